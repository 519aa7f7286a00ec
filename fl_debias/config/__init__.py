"""An experiment's settings: their model, and how presets, files and overrides combine."""
