"""Gather the evidence for each later stage, choose one, and tell the sites."""

from typing import Any

import torch
from scipy import special
from torch import Tensor

from bise_pruning.samples.weights import GroupWeights
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors, snapshot
from fl_debias.config.pretrained import cuts_backbone
from fl_debias.debiasing.stages import GLOBAL, MOVED
from fl_debias.models.split import SplitModel
from fl_debias.protocol.crossfit import MODELS, FeatureMoments, LeaveOneOut
from fl_debias.protocol.scoring import Choose
from fl_debias.scores.choice import TERMS, Choice, choose, gain, of_tables
from fl_debias.scores.counts import named_sums
from fl_debias.scores.results import StageResult
from strategies.session import Session

_BROKEN, _BLUNT = 0.1, 0.1  # losses of plain accuracy, and of AUC
_BY_CHANCE = 0.01
_ROWS_FOR_A_FEATURE = 20


def weighed_groups(session: Session) -> tuple[int, ...]:
    """Those that evidence is summed by. A site's own weights leave it only in totals."""
    is_of_worst = session.config.goal == "worst-group" and session.counts.shape[-1] > 1
    return tuple(session.counts.shape) * is_of_worst


def best_so_far(session: Session) -> Choice:
    config, task, folder = session.config, session.federation.schema.task, session.folder
    results = {name: StageResult.of(folder.result(name) or {}) for name in session.made}
    first, *later = results
    fair = MOVED.name if folder.result(MOVED.name) else first
    start, goal = StageResult.of(folder.result(fair) or {}), config.goal or "balanced"
    if not later:
        return {"goal": goal, "stage": first, "rule": "only"}
    is_named = session.counts.shape == session.federation.schema.group_shape
    is_named = is_named and not (session.debiases and config.infers_bias)
    even = torch.ones(session.counts.shape)
    weights = (
        even if goal == "accuracy" else GroupWeights.of_any(session.counts, "group", task).table
    )

    def from_tables(name: str, weights: Tensor) -> Tensor:
        old, new = (
            named_sums(task, own.trained.counts, "validation") for own in (start, results[name])
        )
        old = {k: own * new["rows"] / old["rows"].clamp(min=1) for k, own in old.items()}
        return of_tables(task, old, new, weights, None, start.trained.noise)

    evidence, broken, blunt = {}, [], []
    for name in later:
        found = results[name].trained.counts.get(f"evidence/{fair}", torch.zeros(TERMS))
        if not found.any() and is_named:
            found = from_tables(name, weights)
            found = found if weighed_groups(session) else found.flatten(1).sum(1)
        evidence[name] = found
        if (plain := from_tables(name, torch.ones(()))).any():
            before, after, _ = gain(plain, task)
            broken += [name] * (after < before - _BROKEN)
        blunt += [name] * (
            (results[name].fit.get("auc") or 1) < (start.fit.get("auc") or 0) - _BLUNT
        )

    def more(name: str) -> Tensor | None:
        if config.privacy.is_private or cuts_backbone(config):  # it has other features
            return None
        decisions = [start.decision, results[name].decision]
        return _on_training_rows(session, name, decisions, evidence[name])

    has_shortcut = goal != "accuracy" and (not is_named or _is_tied(session))
    return choose(first, evidence, task, goal, more if has_shortcut else None, broken, blunt)


def settle_choice(session: Session) -> None:
    """Record the stage to use, and tell each real site that holds it and does not know yet."""
    folder, choice = session.folder, best_so_far(session)
    stage, before, untold = choice["stage"], folder.result("choice") or {}, list[str]()
    if session.config.is_deployed and len(session.made) > 1:
        untold = before["untold"] if before.get("stage") == stage else [*session.federation.sizes]
        lacking = folder.unscored(stage)
        if asked := [name for name in untold if name not in lacking]:
            session.federation.gather(
                Choose(stage), asked, "Choosing the stage", lambda name, _: untold.remove(name), 0
            )
    folder.write_result("choice", {**choice, "untold": untold})


def _is_tied(session: Session) -> bool:
    """Whether the bias says anything about the label, by a G-test of the training rows."""
    tables = session.federation.schema.task.tables(session.counts.flatten(1).double())
    for rows in tables:
        expected = rows.sum(1, True) * rows.sum(0, True) / rows.sum()
        freedom = (int(rows.any(1).sum()) - 1) * (int(rows.any(0).sum()) - 1)
        excess = float(2 * rows.xlogy(rows / expected.clamp(min=1e-9)).sum())
        if freedom > 0 and special.chdtrc(freedom, excess) < _BY_CHANCE / len(tables):
            return True
    return False


def _on_training_rows(
    session: Session, name: str, decisions: list[Json], validation: Tensor
) -> Tensor:
    """`validation` is the evidence so far, which tells what the rows are worth under weights."""
    known = session.folder.result("cross-fitted") or {}
    if name in known:
        return torch.tensor(known[name], dtype=torch.float64)
    what, clients = f"Weighing '{name}'", session.debiasers
    first, later, sizes = (
        session.made[GLOBAL.name].model,
        session.made[name],
        session.federation.rows(clients),
    )
    both: dict[str, Any] = {"plan": later.plan, "counts": session.counts}
    both |= {"first": snapshot(first), "later": snapshot(later.model)}
    both["features"] = {"first": first.head.in_features, "later": later.model.head.in_features}
    _, weight, squared = validation.reshape(TERMS, -1).sum(1)[:3]
    worth, heads, inverses = weight**2 / squared * sizes.train / max(1, sizes.validation), {}, {}
    if worth < _ROWS_FOR_A_FEATURE * first.head.in_features:
        both["later"] = snapshot(SplitModel(later.model.extractor, later.model.head))  # no offsets
        sums, _, clients = session.release(FeatureMoments(**both), name, what, clients)
        inverses = {model: _inverse(sums, model) for model in MODELS}
        heads = {model: own @ sums[f"{model}/targets"] for model, own in inverses.items()}
    both |= {
        "decisions": dict(zip(MODELS, decisions, strict=True)),
        "weighs": weighed_groups(session),
    }
    request = LeaveOneOut(**both, heads=heads, inverses=inverses)
    evidence = session.release(request, name, what, clients).sums["evidence"]
    session.folder.write_result("cross-fitted", known | {name: evidence.tolist()})
    return evidence


def _inverse(sums: Tensors, model: str) -> Tensor:
    """Of the products, with a ridge that counts as one row for each feature."""
    answers, size, _ = sums[f"{model}/targets"].shape
    products = torch.zeros(answers, size, size, dtype=torch.float64)
    products[:, *torch.triu_indices(size, size)] = sums[f"{model}/products"]
    products += products.triu(1).mT
    weight = products[:, -1, -1:].clamp(min=1e-9)
    variances = products.diagonal(0, 1, 2) / weight - (products[:, -1] / weight).square()
    ridge = variances.sum(1, True) * sums[f"{model}/squared weights"][:, None] / weight
    ridges = torch.cat([ridge.expand(-1, size - 1), torch.zeros_like(ridge)], 1) + 1e-6
    return torch.linalg.inv(products + ridges.diag_embed()).contiguous()
