"""Differential privacy: the requests that are answered with noise, and what each one costs."""
