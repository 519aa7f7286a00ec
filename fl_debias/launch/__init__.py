"""Start Flower for a run, watch it, and leave nothing behind."""
