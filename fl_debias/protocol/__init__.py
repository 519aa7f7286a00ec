"""What the server asks, what the clients answer, and its form on the wire."""
