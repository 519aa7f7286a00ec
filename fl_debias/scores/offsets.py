"""Where to draw the line between yes and no, for all rows or for each bias value."""

import math

import torch
from torch import Tensor

from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Schema
from fl_debias.scores.binary import middles

# A bias value with fewer rows of either class gets the line that suits all rows together.
FEWEST_ROWS = 10
MOST_VALUES = 200
_FULL_GROUP = 20  # a smaller one has less say


def require_thresholdable(schema: Schema) -> None:
    classes, *values = schema.group_shape
    if schema.target["kind"] != "classes":
        raise UserError("thresholds=true needs a label with two classes.")
    if classes != 2:
        raise UserError(f"thresholds=true needs a label with two classes, and it has {classes:,}.")
    if not values:
        raise UserError("thresholds=true draws a line for each bias value, so it needs data.bias.")
    if math.prod(values) > MOST_VALUES:
        raise UserError(
            f"thresholds=true takes at most {MOST_VALUES} combinations of bias values, and the "
            f"data has {math.prod(values):,}."
        )


def fit_offsets(edges: Tensor, counts: Tensor, rule: str, sensitivity: float = 0) -> Tensor:
    """What to add to each value's scores. `counts` is [values, 2, bins]."""

    def line(own: Tensor) -> float:
        own = own if own.sum(1).min() >= FEWEST_ROWS else counts.sum(0)
        if rule == "sensitivity":
            return line_that_finds(edges, own[1], sensitivity)
        hits = _hits(own)
        rates = hits / own.sum(1, keepdim=True).clamp(min=1)
        aims = {"accuracy": hits.sum(0), "balanced": rates.sum(0), "worst-group": rates.amin(0)}
        balanced = torch.where(aims[rule] == aims[rule].max(), aims["balanced"], -1)
        equals = edges[balanced == balanced.max()]
        return float(equals[equals.abs().argmin()])

    return 0 - torch.tensor([line(own) for own in counts])


def line_that_finds(edges: Tensor, positive: Tensor, share: float) -> float:
    """The highest line with so many of the positive rows above it."""
    missed = positive.cumsum(0)[:-1] > (1 - share) * positive.sum()
    return float(edges[max(0, int((~missed).sum()) - 1)])


def common_line(edges: Tensor, counts: Tensor, rule: str, start: float) -> float:
    """One line for all the groups in [values, 2, bins]. It leaves `start` only for a real gain."""
    rows = counts.sum(2).double()
    if rule == "worst-group" and (judged := rows >= FEWEST_ROWS).any(0).all():
        aim = (_hits(counts) / rows[..., None])[judged].amin(0)
        error = float(rows[judged].min()) ** -0.5 / 2
    elif rows.sum(0).min() >= FEWEST_ROWS:
        weights = 1 / rows.clamp(min=_FULL_GROUP)
        weights /= 2 * (weights * rows).sum(0)
        aim = _smoothly_right(edges, (weights[..., None] * counts).sum(0))
        error = float((weights.square() * rows).sum().sqrt()) / 2
    else:
        return start
    best, nearest = aim.argmax(), (edges - start).abs().argmin()
    return float(edges[best]) if aim[best] - aim[nearest] > error / 4 else start


def _hits(counts: Tensor) -> Tensor:
    """[..., 2, lines]."""
    below = counts.double().cumsum(-1)
    return torch.stack([below[..., 0, :-1], below[..., 1, -1:] - below[..., 1, :-1]], -2)


def _smoothly_right(edges: Tensor, shares: Tensor) -> Tensor:
    """A row near the line counts in part, or single rows would decide where it goes."""
    scores = middles(edges)
    spread = (shares * (scores - 2 * (shares @ scores)[:, None]).abs()).sum()
    above = ((scores[:, None] - edges) / (spread / 4).clamp(min=1e-3)).sigmoid()
    return shares[0] @ (1 - above) + shares[1] @ above
