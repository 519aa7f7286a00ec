"""A client's part in computing a frozen backbone's features."""

from clients.node.client import Client
from fl_debias.data.inputs.frozen import compute_features
from fl_debias.protocol.features import Computed, ComputeFeatures


def compute(client: Client, question: ComputeFeatures) -> Computed:
    shard, run = client.shard, client.run
    rows = [row for split in (shard.train, shard.validation, shard.test) for row in split.tolist()]
    compute_features(shard.dataset.inputs, run.schema.encoding, rows, run.device, question.share)
    return Computed()
