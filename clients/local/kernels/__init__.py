"""Faster ways to run an extractor in the local loop. None changes the maths."""
