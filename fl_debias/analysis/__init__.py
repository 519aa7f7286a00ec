"""Measures of the learnt features."""
