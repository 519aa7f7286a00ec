"""To be deleted."""

from strategies.phases.thresholds import fit

__all__ = ["fit"]
