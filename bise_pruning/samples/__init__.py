"""Labelled samples, their groups and their weights."""
