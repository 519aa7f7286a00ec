"""The Flower ClientApp, the local training loop, and each client's private state."""
