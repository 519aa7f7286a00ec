"""Training what is left after pruning."""
