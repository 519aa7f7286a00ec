"""Stand-in bias labels, and a client's place among the groups that BISE balances."""

from torch import Tensor

from bise_pruning.samples.identify import predicted_biases
from bise_pruning.samples.weights import GroupWeights, count_groups
from clients.local.learner import Learner
from clients.node.client import Client
from fl_debias.base import storage
from fl_debias.base.errors import RunError
from fl_debias.base.tensors import snapshot
from fl_debias.protocol.averaging import ModelSums
from fl_debias.protocol.identifier import InferBias, TrainIdentifier
from fl_debias.protocol.startup import GroupSums

_INFERRED_BIAS = "inferred-bias.safetensors"
# Even a client with a small share needs a batch in which to measure mutual information.
SMALLEST_BATCH = 16


def train(client: Client, request: TrainIdentifier) -> ModelSums:
    learner = Learner(client, request.model, {}, plain=True)
    loss, _ = learner.plain_epoch("identifier", request.round, [], {})
    share = len(client.data.train) / request.rows
    return ModelSums.of(request.model, snapshot(learner.model), loss, share)


def infer_bias(client: Client, request: InferBias) -> GroupSums:
    identifier, data = client.run.skeleton.eval(), client.data
    identifier.load_state_dict(request.model)
    inferred = {
        "train": predicted_biases(identifier, data.train),
        "validation": predicted_biases(identifier, data.validation),
    }
    storage.write_tensors(client.folder / _INFERRED_BIAS, inferred)
    shape = request.layout(client.run.schema).train.shape
    return GroupSums(count_groups(data.train.codes, inferred["train"], shape))


class Groups:
    """A client's data with the bias that BISE works with, weighed by the counts of all clients."""

    def __init__(self, client: Client, counts: Tensor) -> None:
        self.data, self.counts = client.data, counts
        if client.config.infers_bias:
            if not (path := client.folder / _INFERRED_BIAS).exists():
                raise RunError("it missed the inferring of bias labels.")
            self.data = self.data.with_biases(**storage.read_tensors(path)[0])
        self.weights = GroupWeights.of_any(
            counts, client.config.bise.weighting, client.run.schema.task
        )

    @property
    def share_of_weight(self) -> float:
        own = self.weights.of_answers(self.data.train.codes, self.data.train.biases).double().sum()
        return float(own / (self.weights.table.double() * self.counts).sum())

    @property
    def share_of_rows(self) -> float:
        return int((self.data.train.codes >= 0).sum()) / int(self.counts.sum())

    def batch_size(self, total: int) -> int:
        """This client's part of a batch of `total` that is drawn across the federation."""
        return max(min(SMALLEST_BATCH, total), round(total * self.share_of_weight))
