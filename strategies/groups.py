"""Group weights from the counts of all clients, and each client's share of the total weight."""

import torch
from torch import Tensor

from bise_pruning.weights import GroupWeights, Weighting

# Even a client with a small share needs a batch in which to measure mutual information.
SMALLEST_BATCH = 16


class Groups:
    def __init__(self, counts: dict[str, Tensor], weighting: Weighting) -> None:
        self.counts = torch.stack(list(counts.values())).sum(0)
        table = GroupWeights.from_counts(self.counts, weighting).table.double()
        totals = {client: float((table * own).sum()) for client, own in counts.items()}
        self.shares = {client: total / sum(totals.values()) for client, total in totals.items()}
        self.section = {"counts": self.counts}

    def batch_size(self, client: str, total: int) -> int:
        """This client's part of a batch of `total` that is drawn across the federation."""
        return max(min(SMALLEST_BATCH, total), round(total * self.shares[client]))
