"""The table of stages, and their settings."""
