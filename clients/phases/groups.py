"""A client's place among the groups that BISE balances."""

from dataclasses import replace

from torch import Tensor
from torch.nn import functional

from bise_pruning.samples.weights import GroupWeights, count_groups
from clients.node.client import Client
from fl_debias.base import storage
from fl_debias.base.errors import RunError
from fl_debias.base.tensors import Tensors
from fl_debias.protocol.identifier import GroupSums

_STAND_IN = "inferred-bias.safetensors"
# Even a client with a small share needs a batch in which to measure mutual information.
SMALLEST_BATCH = 16


def keep_stand_in(client: Client, biases: Tensors, values: int) -> GroupSums:
    """Use these, for "train" and "validation", in place of bias labels: of `client.whole`."""
    storage.write_tensors(client.folder / _STAND_IN, biases)
    shape = client.run.schema.group_shape[0], values
    own = biases["train"][client.among_whole("train")]
    return GroupSums(count_groups(client.data.train.codes, own, shape))


class Groups:
    """A client's data with the bias that BISE works with, weighed by the counts of all clients.

    Where the site is a bias, the last axis of those counts has one entry for all the sites. Each
    then weighs by its own counts, which so never leave it.
    """

    def __init__(self, client: Client, counts: Tensor) -> None:
        self.data, self.counts, self._answers = client.data, counts, int(counts.sum())
        self.by_site = counts.dim() > 1 and counts.shape[-1] == 1
        weighting, task = client.config.bise.weighting, client.run.schema.task
        self.weights = GroupWeights.of_any(counts, weighting, task)
        if self.by_site:
            splits, named = (self.data.train, self.data.validation), counts.dim() - 2
            biases = [functional.pad(own.biases[:, :named], (0, 1)) for own in splits]
            self.data = self.data.with_biases(*biases)
            self.counts = count_groups(self.data.train.codes, biases[0], counts.shape)
            own = GroupWeights.of_any(self.counts, "none" if weighting == "none" else "group", task)
            self.weights = replace(self.weights, table=own.table)
        elif client.config.infers_bias:
            if not (path := client.folder / _STAND_IN).exists():
                raise RunError("it missed the inferring of bias labels.")
            kept = storage.read_tensors(path)[0].items()
            self.data = self.data.with_biases(**{s: b[client.among_whole(s)] for s, b in kept})

    @property
    def share_of_weight(self) -> float:
        if self.by_site:
            return self.share_of_rows
        own = self.weights.of_answers(self.data.train.codes, self.data.train.biases).double().sum()
        return float(own / (self.weights.table.double() * self.counts).sum())

    @property
    def share_of_rows(self) -> float:
        return int((self.data.train.codes >= 0).sum()) / self._answers

    def batch_size(self, total: int) -> int:
        """This client's part of a batch of `total` that is drawn across the federation."""
        return max(min(SMALLEST_BATCH, total), round(total * self.share_of_weight))
