"""A user's own data: its forms, and how they are recognised."""
