"""A file for each kind of target."""
