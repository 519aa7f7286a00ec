"""The phases that ask the clients for something, in their form under differential privacy."""

from strategies.phases.private import finetune, search, thresholds, training
from strategies.phases.private.scoring import score

__all__ = ["PHASES", "score"]

PHASES = {
    "train": training.train,
    "search": search.prune,
    "finetune": finetune.finetune,
    "thresholds": thresholds.fit,
}
