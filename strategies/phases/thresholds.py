"""Fit a model's calibration and rule, or an offset for each bias value, to summed histograms."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors, snapshot
from fl_debias.data.settings import BENCHMARKS
from fl_debias.debiasing.stages import GLOBAL, MOVED, THRESHOLDED, Stage
from fl_debias.models.thresholded import ThresholdedModel
from fl_debias.protocol.thresholds import CountTrainingScores
from fl_debias.scores.binary import edges_for, resolve
from fl_debias.scores.offsets import MOST_VALUES, fit_offsets
from fl_debias.scores.risks import Risks, Rule, as_if_left_out, rates_of
from strategies.phases.choice import best_so_far
from strategies.phases.private.budget import calibrates
from strategies.phases.private.estimates import not_negative
from strategies.session import Made, Session

_RARE, _EVEN = 1 / 3, 0.8  # the smallest class, beside an even share
_FEW_FOUND = 1 / 3  # of a class
_ENOUGH_VALIDATION = 2000  # rows, to calibrate without the training rows
# Under noise: few bins hold little of it. A line may fall on any part of one.
_BINS, _PARTS = 24, 8


def rule_for(session: Session, stage: Stage) -> Rule:
    config, task = session.config, session.federation.schema.task
    if not task.questions or (config.privacy.is_private and not calibrates(config)):
        return "model"
    if config.decision.sensitivity or config.goal:
        return "sensitivity" if config.decision.sensitivity else config.goal or "model"
    if config.data.name in BENCHMARKS:  # their figures stand beside published ones
        return "model"
    rows = task.tables(session.counts.reshape(len(session.counts), -1).sum(1).double())
    smallest = min(float(own[own > 0].min() / own[own > 0].mean()) for own in rows if own.any())
    # Noise leaves nothing to score the global model a second time, under the later stages' rule.
    is_compared = stage is not GLOBAL or (config.privacy.is_private and session.debiases)
    if smallest < (_EVEN if is_compared else _RARE):
        return "balanced"
    return "model" if config.privacy.is_private else "likeliest"


def decide(session: Session, stage: Stage, made: Made) -> tuple[Json, Json]:
    """The fields of the stage's `Decision`, and what else the same rows showed."""
    config, schema, rule = session.config, session.federation.schema, rule_for(session, stage)
    task, fields = schema.task, dict[str, Any](rule=rule)
    if config.decision.sensitivity:
        fields["sensitivity"] = config.decision.sensitivity
    if isinstance(made.model, ThresholdedModel):  # its risks are those of the model it came from
        start = session.folder.result((session.folder.result("thresholds") or {})["start"]) or {}
        risks = {k: v for k, v in start.get("decision", {}).items() if k in ("scale", "shift")}
        return fields | risks | {"offsets": made.model.offsets.tolist()}, start.get("fit", {})
    is_needless = rule == "model" and stage.is_baseline
    if is_needless or not task.questions or not config.algorithm.kind.has_global_model:
        return fields, {}
    shape, is_noisy = schema.group_shape[1:], config.privacy.is_private
    by_bias = task.is_yes_or_no and 1 < math.prod(shape) <= MOST_VALUES / len(task.questions)
    if is_noisy:
        if not calibrates(config):
            return fields, {}
        by_bias = by_bias and rule == "worst-group"
        edges, counts, noise = _through_noise(session, made, by_bias, "decision")
        found = Risks.through_noise(task, edges, counts, noise)
    else:
        edges = edges_for(len(task.questions) * math.prod(shape * by_bias), 1024)
        is_enough = session.federation.rows(session.members).validation >= _ENOUGH_VALIDATION
        sums = _exactly(
            session, made, edges, by_bias, rule not in ("model", "likeliest") or not is_enough
        )
        is_left_out = made.freedom is not None
        found = Risks.of(task, edges, sums["train"], sums["validation"], is_left_out=is_left_out)
    is_balanced = stage.phase in ("search", "finetune")
    rates, remarks = rates_of(task, session.counts), {}
    # A weak model's likeliest answer is hardly ever the smaller class, which helps nobody.
    is_timid = rule == "likeliest" and task.is_yes_or_no and found.least_found < _FEW_FOUND
    if is_timid and rule_for(session, MOVED) != rule:
        rule, remarks = rule_for(session, MOVED), {"instead_of": rule}
    fields = found.decision(
        rule, config.decision.sensitivity, rates, is_balanced, by_bias or not is_noisy
    )
    if is_noisy:
        return fields, {}
    biases = schema.biases if by_bias and stage is GLOBAL else ()
    informed = {name: found.informed(shape, at).tolist() for at, name in enumerate(biases)}
    return fields, {"auc": found.auc, "informed": informed} | remarks


def fit(session: Session, stage: Stage, _: Made) -> Made:
    """The stage `thresholded`."""
    if (found := session.folder.result("thresholds")) is None:
        session.show_progress(stage.name, 0, 1)
        session.folder.write_result("thresholds", found := _offsets(session))
        session.show_progress(stage.name, 1, 1)
    start = session.made[found["start"]]
    return Made(ThresholdedModel(start.model, torch.tensor(found["offsets"])), start.plan)


def _offsets(session: Session) -> Json:
    config, made = session.config, session.made[name := best_so_far(session)["stage"]]

    def count(edges: Tensor) -> Tensor:
        sums = _exactly(session, made, edges, by_bias=True, with_training=True)
        return sums["train"] + sums["validation"]

    if config.privacy.is_private:
        edges, counts, _ = _through_noise(session, made, True, THRESHOLDED.name)
    else:
        edges, counts = resolve(count, edges_for(1, 512))
    rule = "sensitivity" if config.decision.sensitivity else config.goal or "balanced"
    offsets = fit_offsets(edges, counts[:, 0], rule, config.decision.sensitivity or 0)
    shape = session.federation.schema.group_shape[1:]
    return {"start": name, "offsets": offsets.view(shape).tolist()}


def _exactly(
    session: Session, made: Made, edges: Tensor, by_bias: bool, with_training: bool
) -> Tensors:
    request = CountTrainingScores(
        plan=made.plan,
        model=snapshot(made.model),
        edges=edges,
        by_bias=by_bias,
        with_training=with_training,
    )
    sums = session.release(request, "decision", "Fitting thresholds").sums
    if made.freedom is None:
        return sums
    return sums | {"train": as_if_left_out(edges, sums["train"], made.freedom)}


def _through_noise(
    session: Session, made: Made, by_bias: bool, purpose: str
) -> tuple[Tensor, Tensor, float]:
    """Edges, counts, and the deviation of the noise in each count."""
    fine = torch.linspace(-3.3, 3.3, _BINS * _PARTS + 1).sinh()
    edges, weights = fine[::_PARTS].clone(), snapshot(made.model)
    request = CountTrainingScores(plan=made.plan, model=weights, edges=edges, by_bias=by_bias)
    sums, variance, _ = session.release(request, purpose, "Fitting thresholds")
    unit = sums["train"].shape[1] ** 0.5
    counts = torch.stack(list(map(not_negative, unit * sums["train"].flatten(0, 2))))
    spread = functional.pad(counts[:, 1:-1].repeat_interleave(_PARTS, 1) / _PARTS, (1, 1))
    spread[:, [0, -1]] = counts[:, [0, -1]]
    return fine, spread.unflatten(0, sums["train"].shape[:3]), unit * variance["train"] ** 0.5
