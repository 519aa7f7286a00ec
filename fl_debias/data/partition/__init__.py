"""Which client each row belongs to, and which split."""
