"""To be deleted."""

from clients.phases.scoring import score as hits
from clients.phases.thresholds import count as scores

__all__ = ["hits", "scores"]
