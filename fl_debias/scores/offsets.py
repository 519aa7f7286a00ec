"""Where to draw the line between two classes, for each bias value."""

import math

import torch
from torch import Tensor

from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Schema
from fl_debias.scores.choice import Goal

# A bias value with fewer rows of either class gets the line that suits all rows together.
FEWEST_ROWS = 10
MOST_VALUES = 200


def require_thresholdable(schema: Schema) -> None:
    classes, *values = schema.group_shape
    if classes != 2:
        raise UserError(f"thresholds=true needs a label with two classes, and it has {classes:,}.")
    if not values:
        raise UserError("thresholds=true draws a line for each bias value, so it needs data.bias.")
    if math.prod(values) > MOST_VALUES:
        raise UserError(
            f"thresholds=true takes at most {MOST_VALUES} combinations of bias values, and the "
            f"data has {math.prod(values):,}."
        )


def fit_offsets(edges: Tensor, counts: Tensor, goal: Goal) -> Tensor:
    """What to add to each value's scores. `counts` is [values, 2, bins]."""
    common = _best_edge(edges, counts.sum(0), goal)
    lines = [
        _best_edge(edges, own, goal) if own.sum(1).min() >= FEWEST_ROWS else common
        for own in counts
    ]
    return 0 - torch.stack(lines)


def _best_edge(edges: Tensor, counts: Tensor, goal: Goal) -> Tensor:
    rows, below = counts.sum(1, keepdim=True), counts.cumsum(1)[:, :-1]
    hits = torch.stack([below[0], rows[1] - below[1]]).double()
    rates = hits / rows.clamp(min=1)
    aims = {"accuracy": hits.sum(0), "balanced": rates.sum(0), "worst-group": rates.amin(0)}
    balanced = torch.where(aims[goal] == aims[goal].max(), aims["balanced"], -1)
    equals = edges[balanced == balanced.max()]
    return equals[equals.abs().argmin()]
