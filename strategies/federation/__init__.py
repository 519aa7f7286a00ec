"""The one way to the clients, and the transports behind it."""
