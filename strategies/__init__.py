"""The Flower ServerApp and its strategies."""
