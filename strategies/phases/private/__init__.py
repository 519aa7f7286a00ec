"""The server's side of each phase under differential privacy."""
