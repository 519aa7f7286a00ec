"""Which attributes may be shortcuts, judged from sums.

A suspect says something about the label, and within a label the model does better on some of its
values than on others. Neither suffices: a model also leans on noise, and ignores some causes.
"""

from typing import NamedTuple

import torch
from scipy import special
from torch import Tensor

from bise_pruning.samples.targets import Target
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors

LEVEL = 0.01  # the chance of any suspect where there is no shortcut
_TELLING = 0.1  # of the label's entropy, that a site must explain to be taken as the bias
_WORST, _FEWEST_ROWS = 3, 10


class Finding(NamedTuple):
    p: float  # before the correction for the number of attributes
    strength: float  # the share of the label's entropy that it explains


def of_attribute(table: Tensor, task: Target) -> Finding:
    """`table` is [moments, codes, values]."""

    def find(own: Tensor) -> Finding:
        rows, scores, squares = own.movedim(1, 0)[:3]
        fitted = rows.xlogy(rows / rows.sum(0).clamp(min=1)).sum()
        p, strength = _association(rows.sum(1), fitted, int(rows.sum(0).count_nonzero()))
        within = (scores.square() / rows.clamp(min=1)).sum()
        cells = int(rows.count_nonzero())
        q = _variance(rows.sum(1), scores.sum(1), squares.sum(), within, cells)
        return Finding(max(p, q), strength)

    return _clearest([find(own) for own in task.tables(table.movedim(1, 0))])


def of_site(sums: Tensors, task: Target) -> Finding:
    """For the site, the second test is whether the features give it away."""

    def find(at: int, rows: Tensor, totals: Tensor) -> Finding:
        own = {key: sums[key][at] for key in ("likelihood", "cells", "features", "squares")}
        p, strength = _association(rows, own["likelihood"], int(sums["sites"]))
        # Tested as if they were one number, which errs towards finding nothing.
        q = _variance(rows, totals.norm(dim=1), own["squares"], own["features"], int(own["cells"]))
        return Finding(max(p, q), strength)

    tables = zip(task.tables(sums["rows"]), task.tables(sums["totals"]), strict=True)
    return _clearest([find(at, *own) for at, own in enumerate(tables)])


def is_telling(finding: Finding) -> bool:
    return finding.strength >= _TELLING


def served_worst(table: Tensor, codes: list[str], values: list[str]) -> list[Json]:
    rows, _, _, losses, hits = table
    is_listed = (rows >= _FEWEST_ROWS) & (hits < rows)
    means = torch.where(is_listed, losses / rows, -1).flatten()
    cells = [divmod(int(at), rows.shape[1]) for at in means.argsort(descending=True)[:_WORST]]
    return [
        {"label": codes[at[0]], "value": values[at[1]], "rows": int(rows[at])}
        | {"loss": float(losses[at] / rows[at]), "right": float(hits[at] / rows[at])}
        for at in cells
        if is_listed[at]
    ]


def _clearest(findings: list[Finding]) -> Finding:
    """Among several labels the clearest one counts, corrected for their number."""
    best = min(findings, key=lambda own: (own.p, -own.strength))
    return best._replace(p=best.p * len(findings))


def _association(rows: Tensor, fitted: Tensor, values: int) -> tuple[float, float]:
    """A G-test. `fitted` is the labels' log-likelihood where each value has its own rates."""
    plain = rows.xlogy(rows / rows.sum().clamp(min=1)).sum()
    freedom = (int(rows.count_nonzero()) - 1) * (values - 1)
    if freedom < 1 or fitted <= plain:
        return 1.0, 0.0
    return float(special.chdtrc(freedom, float(2 * (fitted - plain)))), float(1 - fitted / plain)


def _variance(rows: Tensor, totals: Tensor, squares: Tensor, within: Tensor, cells: int) -> float:
    """An F-test of cells within codes. `within` adds up each cell's squared total over its rows."""
    plain = (totals.square() / rows.clamp(min=1)).sum()
    explained, left = float(within - plain), float(squares - within)
    freedom, spare = cells - int(rows.count_nonzero()), int(rows.sum()) - cells
    if min(freedom, spare) < 1 or explained <= 1e-9 * squares:
        return 1.0
    ratio = explained / freedom / max(left / spare, 1e-300)
    return float(special.fdtrc(freedom, spare, ratio))
