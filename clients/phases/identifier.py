"""Stand-in bias labels, from a model that has learnt little but the shortcut."""

from bise_pruning.samples.identify import predicted_biases
from clients.local.learner import Learner
from clients.node.client import Client
from clients.phases.groups import keep_stand_in
from fl_debias.base.tensors import snapshot
from fl_debias.protocol.averaging import ModelSums
from fl_debias.protocol.identifier import GroupSums, InferBias, TrainIdentifier


def train(client: Client, request: TrainIdentifier) -> ModelSums:
    learner = Learner(client, request.model, {}, plain=True)
    loss, _ = learner.plain_epoch("identifier", request.round, [], {})
    share = len(client.data.train) / request.rows
    return ModelSums.of(request.model, snapshot(learner.model), loss, share)


def infer_bias(client: Client, request: InferBias) -> GroupSums:
    identifier, data = client.run.skeleton.eval(), client.whole.data
    identifier.load_state_dict(request.model)
    inferred = {
        "train": predicted_biases(identifier, data.train),
        "validation": predicted_biases(identifier, data.validation),
    }
    return keep_stand_in(client, inferred, client.run.schema.group_shape[0])
