"""Use a finished run's models: load, predict and export."""
