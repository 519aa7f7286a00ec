"""Fit the fields of a `Decision` to histograms of a model's scores, on rows that are no test rows.

Each question gets a logistic regression on its score, as in Platt's scaling.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from fl_debias.base.storage import Json
from fl_debias.scores.binary import auc, middles
from fl_debias.scores.offsets import common_line, line_that_finds
from fl_debias.tasks.base import Task, mean

# "model" takes the answer that the model rates highest, and "likeliest" does unless it is skewed.
Rule = Literal["model", "likeliest", "accuracy", "balanced", "worst-group", "sensitivity"]

_PULL = 1.0, 0.05  # towards a scale of 1 and no shift, as precisions
_FIXED = 1e12
_LEAST_SCALE = 0.02  # so that the ranking stays the model's
_WHEN_OVERFITTED = 10  # the rows that all the training rows then count as
_EXPECTED = 5  # positive rows that are added as the risks expect them, to steady a rule


@dataclass(frozen=True)
class Risks:
    task: Task
    edges: Tensor
    counts: Tensor  # [values, questions, 2, bins], of the rows that they were fitted to
    fitted: Tensor  # [questions, 2]: the scale and the shift
    is_exact: bool = True

    @classmethod
    def of(
        cls,
        task: Task,
        edges: Tensor,
        train: Tensor,
        validation: Tensor,
        scale: list[float] | None = None,
        is_left_out: bool = False,
    ) -> "Risks":
        """A model is too sure of its training rows. They count unless the others show that.

        Once they are as if left out, it takes more to show it, such as many rows of one person.
        """
        scores, unseen = middles(edges), validation.sum(0).double()
        scale = scale or (None if unseen.any() or is_left_out else [1.0] * len(unseen))
        fitted = platt(scores, (counts := train.double() + validation).sum(0), scale)
        if train.any() and unseen.any():
            apart = platt(scores, unseen, scale)
            excess = (_losses(scores, unseen, fitted) - _losses(scores, unseen, apart)).sum()
            if excess > len(fitted) + (5 if is_left_out else 1.5) * len(fitted) ** 0.5:
                share = _WHEN_OVERFITTED * len(fitted) / float(train.sum())
                counts = validation + train * min(1, share)
                fitted = platt(scores, counts.sum(0).double(), scale)
        return cls(task, edges, counts.double(), fitted)

    @classmethod
    def through_noise(cls, task: Task, edges: Tensor, counts: Tensor, noise: float) -> "Risks":
        """Bins that the noise drowns are left out, and a question with too few rows left as is."""
        pooled, noise = counts.sum(0), noise * len(counts) ** 0.5
        pooled = pooled * (pooled.sum(1, keepdim=True) > noise / 2)  # a bin is cut into eight
        is_clear = pooled.sum(2).amin(1) > 10 * noise
        fitted = platt(middles(edges), pooled * is_clear[:, None, None])
        return cls(task, edges, counts, fitted, is_exact=False)

    @property
    def auc(self) -> float | None:
        return mean(map(auc, self.counts.sum(0)))

    @property
    def least_found(self) -> float:
        """The smallest share of a yes or of a no that the likeliest answer gets right."""
        is_yes = self.fitted[:, :1] * middles(self.edges) + self.fitted[:, 1:] > 0
        counts = self.counts.sum(0)
        hits = (counts * torch.stack([~is_yes, is_yes], 1)).sum(2)
        return float((hits / counts.sum(2)).nan_to_num(1).min())

    def decision(
        self,
        rule: Rule,
        sensitivity: float | None,
        rates: Tensor,
        is_balanced: bool = False,
        is_searched: bool = True,
    ) -> Json:
        """`rates` has each question's share of yes. A model `is_balanced` by its training."""
        scale, shift = self.fitted.T
        fields: Json = {"rule": rule, "scale": scale.tolist(), "shift": shift.tolist()}
        if rule in ("model", "likeliest") and self.is_exact and (common := self._in_common()):
            return fields | {"scale": common[:1] * len(rates), "shift": common[1:] * len(rates)}
        if rule == "accuracy" or (rule == "likeliest" and not is_balanced):
            even = 1 / (2 if self.task.is_yes_or_no else len(rates))
            return fields | {"thresholds": [even] * len(rates)}
        if rule in ("model", "likeliest") or (is_balanced and not self.task.is_yes_or_no):
            return fields
        lines = (rates.logit(1e-6) - shift) / scale * (not is_balanced)
        if rule == "sensitivity" and sensitivity:
            fields["sensitivity"] = sensitivity
            risks = (scale[:, None] * middles(self.edges) + shift[:, None]).sigmoid()
            expected = functional.normalize(risks * self.counts.sum((0, 2)), 1)
            for at, own in enumerate(self.counts.sum(0)[:, 1] + _EXPECTED * expected):
                lines[at] = line_that_finds(self.edges, own, sensitivity)
        elif is_searched and self.task.is_yes_or_no:
            for at, own in enumerate(self.counts.unbind(1)):
                lines[at] = common_line(self.edges, own, rule, float(lines[at]))
        return fields | {"thresholds": (scale * lines + shift).sigmoid().tolist()}

    def _in_common(self) -> list[float] | None:
        """One fit for all questions that changes no likeliest answer, if it does as well."""
        scores, counts = middles(self.edges), self.counts.sum(0)
        pull = (_PULL[0], _FIXED) if self.task.is_yes_or_no else _PULL
        common = _descend(scores, counts.sum(0, True), self.fitted.new_tensor([[1, 0]]), pull)
        excess = (_losses(scores, counts, common) - _losses(scores, counts, self.fitted)).sum()
        is_enough = excess < len(counts) + 2.5 * len(counts) ** 0.5 and common[0, 0] > _LEAST_SCALE
        return common[0].round(decimals=6).tolist() if is_enough else None

    def informed(self, shape: tuple[int, ...], bias: int) -> Tensor:
        """[values, questions, 2]: the fit of a model that also knows this bias's value."""
        own = self.counts.unflatten(0, shape).movedim(bias, 0)
        own = own.reshape(shape[bias], -1, *self.counts.shape[1:]).sum(1)
        start = self.fitted.repeat(len(own), 1)
        fitted = _descend(middles(self.edges), own.flatten(0, 1), start, (_FIXED, 1.0))
        return fitted.view(len(own), -1, 2)


def as_if_left_out(edges: Tensor, counts: Tensor, freedom: Tensor) -> Tensor:
    """A linear head's training rows, each at about the score that the other rows would give it.

    As in generalised cross-validation, every row is taken to pull the head equally hard.
    """
    scores, each = middles(edges), counts.flatten(0, 1).double()
    shifts = platt(scores, each, [1.0] * len(each))[:, 1:]  # a debiased head was fitted with them
    risks, rows = (scores + shifts).sigmoid().unflatten(0, counts.shape[:2]), counts.sum(2)
    spare = (1 - freedom / rows.sum((0, 2)).clamp(min=1)).clamp(min=0.1)
    pull = freedom / (rows * risks * (1 - risks)).sum((0, 2)).clamp(min=1e-9) / spare
    moved = scores + pull[:, None, None] * torch.stack([risks, risks - 1], 2)
    return torch.zeros_like(counts).scatter_add(3, torch.bucketize(moved.float(), edges), counts)


def platt(scores: Tensor, counts: Tensor, scale: list[float] | None = None) -> Tensor:
    """[questions, 2], from [questions, 2, bins]. With `scale`, only the shifts are fitted."""
    start = torch.tensor([[own, 0] for own in scale or [1] * len(counts)], dtype=torch.float64)
    fitted = _descend(scores, counts, start, (_FIXED if scale else _PULL[0], _PULL[1]))
    if scale or fitted[:, 0].min() >= _LEAST_SCALE:
        return fitted
    return platt(scores, counts, fitted[:, 0].clamp(min=_LEAST_SCALE).tolist())


def _descend(scores: Tensor, counts: Tensor, start: Tensor, pull: tuple[float, float]) -> Tensor:
    """Newton's method, for all the questions at once."""
    scores, counts = scores[used := counts.sum((0, 1)) > 0], counts[..., used]
    terms, pulls = torch.stack([scores, torch.ones_like(scores)]), start.new_tensor(pull)
    fitted, rows, lengths = start, counts.sum(1), 0.25 ** torch.arange(7)[:, None, None]
    for _ in range(40):
        risks = (fitted @ terms).sigmoid()
        gradient = (rows * risks - counts[:, 1]) @ terms.T + pulls * (fitted - start)
        bends = ((rows * risks * (1 - risks))[:, None] * terms) @ terms.T + pulls.diag()
        step = torch.linalg.solve(bends, gradient)
        if step.abs().max() < 1e-4:
            break
        trials = fitted - lengths * step
        losses = _losses(scores, counts, trials) + (trials - start).square() @ pulls / 2
        fitted = trials[losses.argmin(0), torch.arange(len(start))]
    return fitted


def _losses(scores: Tensor, counts: Tensor, fitted: Tensor) -> Tensor:
    odds = fitted[..., :1] * scores + fitted[..., 1:]
    return (counts.sum(1) * functional.softplus(odds) - counts[:, 1] * odds).sum(-1)


def rates_of(task: Task, counts: Tensor, usual: Tensor | None = None) -> Tensor:
    """Each question's share of yes, from rows by group. Few rows are drawn towards `usual`."""
    no, yes = task.by_question(counts.reshape(len(counts), -1).sum(1)).double().T
    if usual is None:
        return (yes + 0.5) / (no + yes + 1)
    rows = _EXPECTED / usual.minimum(1 - usual)
    return (yes + rows * usual) / (no + yes + rows)
