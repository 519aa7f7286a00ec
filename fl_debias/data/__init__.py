"""Readers for each family of data, and the way from rows to clients."""
