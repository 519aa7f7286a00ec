"""Score the shared model and this client's own, as counts."""

from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from bise_pruning.graph.surgery import cut, remaining
from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.weights import GroupWeights, count_groups
from clients.local.kernels.choose import scoring_forward
from clients.local.learner import Learner
from clients.node import answers
from clients.node.client import Client
from clients.phases.identifier import Groups
from fl_debias.algorithms.calibration import calibrate
from fl_debias.base import storage
from fl_debias.base.tensors import Tensors, prefixed, section, snapshot
from fl_debias.data.dataset import Shard
from fl_debias.debiasing.stages import GLOBAL, STAGES, THRESHOLDED
from fl_debias.models.saved import SavedModel
from fl_debias.models.split import SplitModel
from fl_debias.models.thresholded import logits_from, restored
from fl_debias.protocol.envelopes import unpack
from fl_debias.protocol.scoring import (
    SPREAD_STEPS,
    Choose,
    CountTestScores,
    Figures,
    HistogramSums,
    OwnFigures,
    Receipt,
    Score,
    ScoreSums,
    TwoClasses,
)
from fl_debias.protocol.sums import zeros
from fl_debias.scores import binary
from fl_debias.scores.counts import count_answers, count_hits
from fl_debias.scores.paired import count_disagreements


class RoundScores(NamedTuple):
    test: Tensor
    personal: Tensor


def score_round(learner: Learner, round_: int) -> RoundScores:
    """A point of the learning curves, for the model that `round_` left."""
    client, offset = learner.client, learner.offset()
    personal = learner.algorithm.personal_model(learner.model, learner.plugins)
    if client.config.calibrates:
        offset = _calibrated(client, personal, offset, round_)
    return _count(client, _test_logits(client, learner.model, personal, offset))


def score(client: Client, request: Score) -> ScoreSums:
    stage, schema, data = STAGES[request.stage], client.run.schema, client.data
    private = client.store.load(request.versions.get(client.name))
    shared, personal, offset = _models(client, request, private)
    logits = _test_logits(client, shared, personal, offset)
    counts, is_binary = (
        _count(client, logits),
        schema.task.reads == "names" and len(schema.labels) == 2,
    )
    classes = {name: _two_classes(own, data.test) for name, own in logits.items() if is_binary}

    validation, predicted = zeros(2, *schema.group_shape), zeros(*schema.group_shape)
    if "test" in logits:
        guesses = _logits(shared, shared.features(data.validation), data.validation)
        validation = count_answers(guesses, data.validation, schema.group_shape)
        predicted = count_groups(
            schema.task.guesses(logits["test"]).where(data.test.codes >= 0, -1),
            data.test.biases,
            schema.group_shape,
        )
    hits, rows = counts.personal.tolist()
    steps = round(SPREAD_STEPS * hits / max(rows, 1))
    sums = ScoreSums(
        personal=counts.personal,
        late=counts.personal * (client.name in request.late),
        floor=_hits(_constant(client), data.test),
        spread=torch.tensor([rows > 0, steps, steps**2]),
        repeats=_repeats(client.shard),
        missed=torch.tensor([_missed(classes.get(name)) for name in ("personal", "test")]),
        test=counts.test,
        validation=validation,
        predicted=predicted,
        disagreements={name: _against(client, request, name, logits) for name in request.earlier},
    )
    figures = Figures((hits, rows), (int(sums.test[0].sum()), int(sums.test[1].sum())), classes)
    if not stage.is_baseline:
        own = section("model", private) if personal is shared else snapshot(personal)
        saved = SavedModel(client.config.model, schema, request.model, request.plan)
        own = {"offset": offset.cpu()} | prefixed("model", own)
        tables = {name: table.tolist() for name, table in sums.tables("test" in logits).items()}
        result = {"counts": tables, "clients": {client.name: asdict(figures)}}
        client.keep(stage.name, saved, own, result)
        if "test" in logits:
            answers.keep_logits(client, stage.name, logits["test"])
    storage.write_json(_figures_file(client, stage.name), asdict(figures), durable=False)
    return sums


def own_figures(client: Client, question: OwnFigures) -> Figures:
    return unpack(Figures, storage.read_json(_figures_file(client, question.stage)), {})


def count_scores(client: Client, request: CountTestScores) -> HistogramSums:
    test = client.data.test
    scores = binary.log_odds(answers.kept_logits(client, request.stage))
    *starts, size = torch.tensor([1, *client.run.schema.group_shape[1:]]).cumsum(0).tolist()
    sets = torch.nn.functional.pad(test.biases + torch.tensor(starts).long(), (1, 0))
    return HistogramSums(
        binary.count_scores(scores, test.labels, sets, size, request.edges),
        binary.sum_chances(scores, test.labels, sets, size),
    )


def choose(client: Client, request: Choose) -> Receipt:
    client.use_by_default(STAGES[request.stage].name)
    return Receipt()


def _models(
    client: Client, request: Score, private: Tensors
) -> tuple[SplitModel, SplitModel, Tensor]:
    """The shared model, this client's own, and the offset to the own one's features."""
    config, run, stage = client.config, client.run, STAGES[request.stage]
    if is_debiased := stage is not GLOBAL:
        # PRBM follows the pruning: it loses the features that the head lost.
        offset = Learner(client, snapshot(run.skeleton), private).offset()
        offset = offset[remaining(len(offset), request.plan.get("head", {}).get("in", []))]
        model = cut(run.skeleton, request.plan).placed(run.device)
        shared = personal = restored(model, request.model)
    else:
        learner = Learner(client, request.model, private)
        shared, offset = learner.model, learner.offset()
        personal = learner.algorithm.personal_model(shared, learner.plugins)
    if stage is THRESHOLDED:  # an offset of the client's own would move the lines that were drawn
        return shared, personal, torch.zeros_like(offset)

    refits = config.calibrates or client.name in request.late or (is_debiased and config.has_prbm)
    if refits and len(client.data.train) and not stage.is_baseline:
        # Unbalanced, the new offset would bring the shortcut back.
        balance = _balance(client, request.counts) if is_debiased else None
        offset = _calibrated(client, personal, offset, config.rounds, balance)
    return shared, personal, offset


def _balance(client: Client, counts: Tensor) -> Tensor:
    train = Groups(client, counts).data.train
    return GroupWeights.of_any(counts).of(train.labels, train.biases)


def _calibrated(
    client: Client, model: SplitModel, offset: Tensor, round_: int, weights: Tensor | None = None
) -> Tensor:
    with client.seeded(round_, "calibration"):
        return calibrate(model, client.data.train, offset, client.config.calibration, weights)


def _test_logits(
    client: Client, shared: SplitModel, personal: SplitModel, offset: Tensor
) -> Tensors:
    """The own model's under "personal", and the shared one's, if there is one, under "test"."""
    test = client.data.test

    def features_of(model: SplitModel) -> Tensor:
        extract = scoring_forward(model.extractor, client.config.train, model.device)
        return model.features(test, extract)

    features = features_of(personal)
    logits = {"personal": _logits(personal, features + offset, test)}
    if client.config.algorithm.kind.has_global_model:
        features = features if personal is shared else features_of(shared)
        logits["test"] = _logits(shared, features, test)
    return logits


@torch.no_grad()
def _logits(model: SplitModel, features: Tensor, samples: Samples) -> Tensor:
    return logits_from(model, features, samples.biases).cpu()


def _count(client: Client, logits: Tensors) -> RoundScores:
    test, shape = client.data.test, client.run.schema.group_shape
    own = _hits(logits["personal"], test)
    if "test" not in logits:
        return RoundScores(zeros(2, *shape), own)
    return RoundScores(count_answers(logits["test"], test, shape), own)


def _constant(client: Client) -> Tensor:
    train, schema = client.data.train, client.run.schema
    rows = count_groups(train.codes, train.biases[:, :0], schema.group_shape[:1])
    return schema.task.offsets(rows + 0.5).expand(len(client.data.test), -1)


def _hits(outputs: Tensor, samples: Samples) -> Tensor:
    known = (samples.codes >= 0).sum(1).clamp(min=1)
    hits = samples.target.hits(outputs, samples.labels).sum(1) / known
    return torch.tensor([round(float(hits.double().sum())), len(samples)])


def _repeats(shard: Shard) -> Tensor:
    groups = shard.test if shard.dataset.groups is None else shard.dataset.groups[shard.test]
    return torch.from_numpy(groups).unique(return_counts=True)[1].square().sum()


def _two_classes(logits: Tensor, test: Samples) -> TwoClasses:
    hits, rows = count_hits(logits.argmax(1), test.with_biases(test.biases[:, :0]), (2,)).tolist()
    figures = binary.exact_figures(binary.log_odds(logits), test.labels)
    return TwoClasses((hits[0], rows[0]), (hits[1], rows[1]), **figures)


def _missed(own: TwoClasses | None) -> list[int]:
    return [int(binary.is_missed(*p)) for p in (own.negative, own.positive)] if own else [0, 0]


def _against(client: Client, request: Score, stage: str, logits: Tensors) -> Tensor:
    shape, earlier = client.run.schema.group_shape, answers.kept_labels(client, stage)
    if (
        earlier is None
        or client.run.schema.task.reads != "names"
        or client.name in request.earlier[stage]
    ):  # or they are an older model's
        return zeros(3, *shape)
    return count_disagreements(earlier, logits["test"].argmax(1), client.data.test, shape)


def _figures_file(client: Client, stage: str) -> Path:
    return client.folder / "figures" / f"{STAGES[stage].name}.json"
