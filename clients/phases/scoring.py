"""Score the shared model and this client's own, as counts."""

from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from bise_pruning.samples import Samples
from bise_pruning.surgery import cut, remaining
from bise_pruning.weights import GroupWeights, count_groups
from clients.local.learner import Learner
from clients.node.client import Client
from clients.phases.identifier import Groups
from fl_debias.algorithms.calibration import calibrate
from fl_debias.base import storage
from fl_debias.base.tensors import prefixed, section, snapshot
from fl_debias.debiasing.stages import GLOBAL, STAGES
from fl_debias.models.saved import SavedModel
from fl_debias.models.split import SplitModel
from fl_debias.protocol.envelopes import unpack
from fl_debias.protocol.scoring import Figures, OwnFigures, Score, ScoreSums
from fl_debias.protocol.sums import zeros
from fl_debias.scores.counts import count_hits


def score_round(learner: Learner, round_: int) -> ScoreSums:
    """A point of the learning curves, for the model that `round_` left."""
    client, offset = learner.client, learner.offset()
    personal = learner.algorithm.personal_model(learner.model, learner.plugins)
    if client.config.calibrates:
        offset = _calibrated(client, personal, offset, round_)
    return _test_counts(client, learner.model, personal, offset)


def score(client: Client, request: Score) -> ScoreSums:
    config, run, stage = client.config, client.run, STAGES[request.stage]
    private, is_debiased = client.store.load(request.versions.get(client.name)), stage is not GLOBAL
    if is_debiased:
        # PRBM follows the pruning: it loses the features that the head lost.
        offset = Learner(client, snapshot(run.skeleton), private).offset()
        offset = offset[remaining(len(offset), request.plan.get("head", {}).get("in", []))]
        shared = personal = cut(run.skeleton, request.plan).placed(run.device)
        shared.load_state_dict(request.model)
    else:
        learner = Learner(client, request.model, private)
        shared, offset = learner.model, learner.offset()
        personal = learner.algorithm.personal_model(shared, learner.plugins)

    refits = config.calibrates or client.name in request.late or (is_debiased and config.has_prbm)
    if refits and len(client.data.train) and not stage.is_baseline:
        # Unbalanced, the new offset would bring the shortcut back.
        balance = _balance(client, request.counts) if is_debiased else None
        offset = _calibrated(client, personal, offset, config.rounds, balance)

    sums, has_shared = (
        _test_counts(client, shared, personal, offset),
        config.algorithm.kind.has_global_model,
    )
    if has_shared:
        validation = client.data.validation
        predictions = _predict(shared, shared.features(validation))
        sums = replace(sums, validation=count_hits(predictions, validation, run.schema.group_shape))
    if not stage.is_baseline:
        own = section("model", private) if personal is shared else snapshot(personal)
        saved = SavedModel(config.model, run.schema, request.model, request.plan)
        own = {"offset": offset.cpu()} | prefixed("model", own)
        client.keep(stage.name, saved, own, sums.tables(has_shared))
    figures = Figures(_totals(sums.personal), _totals(sums.test))
    storage.write_json(_figures_file(client, stage.name), asdict(figures), durable=False)
    return sums


def own_figures(client: Client, question: OwnFigures) -> Figures:
    return unpack(Figures, storage.read_json(_figures_file(client, question.stage)), {})


def _figures_file(client: Client, stage: str) -> Path:
    return client.folder / "figures" / f"{STAGES[stage].name}.json"


def _totals(table: Tensor) -> tuple[int, int]:
    return int(table[0].sum()), int(table[1].sum())


def _balance(client: Client, counts: Tensor) -> Tensor:
    train = Groups(client, counts).data.train
    return GroupWeights.of_any(counts).of(train.labels, train.biases)


def _calibrated(
    client: Client, model: SplitModel, offset: Tensor, round_: int, weights: Tensor | None = None
) -> Tensor:
    with client.seeded(round_, "calibration"):
        return calibrate(model, client.data.train, offset, client.config.calibration, weights)


def _test_counts(
    client: Client, shared: SplitModel, personal: SplitModel, offset: Tensor
) -> ScoreSums:
    test, shape = client.data.test, client.run.schema.group_shape
    features, none = personal.features(test), zeros(2, *shape)
    own = _hits(_predict(personal, features + offset), test)
    floor = _hits(client.data.train.labels.bincount(minlength=1).argmax(), test)
    if not client.config.algorithm.kind.has_global_model:
        return ScoreSums(own, floor, none, none, none[0])
    predictions = _predict(shared, features if personal is shared else shared.features(test))
    predicted = count_groups(predictions, test.biases, shape)
    return ScoreSums(own, floor, count_hits(predictions, test, shape), none, predicted)


@torch.no_grad()
def _predict(model: SplitModel, features: Tensor) -> Tensor:
    return model.head(features).argmax(dim=1).cpu()


def _hits(predictions: Tensor, samples: Samples) -> Tensor:
    return torch.tensor([int((predictions == samples.labels).sum()), len(samples)])
