"""Score the shared model and this client's own, as counts."""

import torch
from torch import Tensor

from bise_pruning.samples import Samples
from bise_pruning.surgery import cut, remaining
from bise_pruning.weights import GroupWeights, count_groups
from clients.local.learner import Learner
from clients.masks import debiasing_data
from clients.node.client import Client
from fl_debias.algorithms.calibration import calibrate
from fl_debias.base import seeds
from fl_debias.base.tensors import Tensors, prefixed, section, snapshot
from fl_debias.models.saved import SavedModel
from fl_debias.models.split import SplitModel
from fl_debias.protocol.wire import Packet
from fl_debias.scores.counts import count_hits


def score_round(learner: Learner, round_: int) -> Tensors:
    """A point of the learning curves, for the model that `round_` left."""
    client = learner.client
    personal = learner.algorithm.personal_model(learner.model, learner.plugins)
    offset = learner.offset()
    if client.config.calibrates:
        offset = _calibrated(client, personal, offset, round_)
    return _test_counts(client, learner.model, personal, offset)


def evaluate(client: Client, request: Packet) -> Packet:
    """Score a finished stage or a baseline, and leave this client's own model on its disk."""
    fields, config, weights = request.fields, client.config, request.sections["model"]
    stage, plan = fields["stage"], fields["plan"]
    private = client.store.load(fields["version"])
    if stage == "global":
        learner = Learner(client, weights, private)
        shared, offset = learner.model, learner.offset()
        personal = learner.algorithm.personal_model(shared, learner.plugins)
    else:
        # PRBM follows the pruning: it loses the features that the head lost.
        offset = Learner(client, snapshot(client.run.skeleton), private).offset()
        offset = offset[remaining(len(offset), plan.get("head", {}).get("in", []))]
        shared = personal = cut(client.run.skeleton, plan).placed(client.run.device)
        shared.load_state_dict(weights)

    if fields["personalize"]:
        is_pruned = stage != "global"
        if config.calibrates or fields["late"] or (is_pruned and config.has_prbm):
            # Unbalanced, the new offset would bring the shortcut back.
            balance = _sample_weights(client, request) if is_pruned and not fields["late"] else None
            offset = _calibrated(client, personal, offset, config.rounds, balance)

    counts = _test_counts(client, shared, personal, offset)
    if config.algorithm.kind.has_global_model:
        validation = client.data.validation
        predictions = _predict(shared, shared.features(validation))
        counts["validation"] = count_hits(predictions, validation, client.run.schema.group_shape)
    if fields["personalize"]:
        own = section("model", private) if personal is shared else snapshot(personal)
        saved = SavedModel(config.model, client.run.schema, weights, plan)
        client.keep(stage, saved, {"offset": offset.cpu()} | prefixed("model", own), counts)
    return Packet(sections={"counts": counts})


def _sample_weights(client: Client, request: Packet) -> Tensor | None:
    if "groups" not in request.sections:
        return None
    train = debiasing_data(client).train
    weights = GroupWeights.from_counts(request.sections["groups"]["counts"])
    return weights.of(train.labels, train.biases)


def _calibrated(
    client: Client, model: SplitModel, offset: Tensor, round_: int, weights: Tensor | None = None
) -> Tensor:
    with seeds.seeded(client.config.seed, client.name, round_, "calibration"):
        return calibrate(model, client.data.train, offset, client.config.calibration, weights)


def _test_counts(
    client: Client, shared: SplitModel, personal: SplitModel, offset: Tensor
) -> Tensors:
    test = client.data.test
    features = personal.features(test)
    commonest = client.data.train.labels.bincount().argmax()
    counts = {
        "personal": _hits(_predict(personal, features + offset), test),
        "floor": _hits(commonest, test),
    }
    if client.config.algorithm.kind.has_global_model:
        features = features if personal is shared else shared.features(test)
        predictions, shape = _predict(shared, features), client.run.schema.group_shape
        counts["test"] = count_hits(predictions, test, shape)
        if client.run.schema.biases:
            counts["predicted"] = count_groups(predictions, test.biases, shape)
    return counts


@torch.no_grad()
def _predict(model: SplitModel, features: Tensor) -> Tensor:
    return model.head(features).argmax(dim=1).cpu()


def _hits(predictions: Tensor, samples: Samples) -> Tensor:
    return torch.tensor([int((predictions == samples.labels).sum()), len(samples)])
