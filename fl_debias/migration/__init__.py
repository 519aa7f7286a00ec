"""Turns what format 1 stored into format 2. No other code knows how old a file is.

Two releases wrote format 1: the first is commit 975df7b, and the second 126546d.
"""
