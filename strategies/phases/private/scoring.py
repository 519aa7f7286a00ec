"""To be deleted."""

from strategies.phases.scoring import score

__all__ = ["score"]
