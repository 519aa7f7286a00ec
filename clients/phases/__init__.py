"""A client's side of each phase: its part of each sum."""
