"""A model's structure: tracing it, gating it, and cutting it."""
