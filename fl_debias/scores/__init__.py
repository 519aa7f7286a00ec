"""Counts that add across clients, and the figures that follow from them."""
