"""The server's side of each phase: what to ask, and what to do with the sum."""
