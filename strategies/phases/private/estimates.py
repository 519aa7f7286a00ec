"""Counts from noised counts. This is arithmetic on what was released, and costs no privacy."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fl_debias.base.tensors import Tensors
from fl_debias.protocol.private.releases import Release
from strategies.session import Session


class Estimate(NamedTuple):
    sums: Tensors
    deviation: float  # of the noise in a part whose gain is 1
    heard: list[str]


def estimate(
    session: Session,
    request: Release,
    what: str,
    clients: Sequence[str] | None = None,
    quorum: float | None = None,
) -> Estimate:
    """The clients' sums in their own units. By default, those of the clients that train."""
    federation, clients = session.federation, session.members if clients is None else clients
    sums, heard = federation.total(request, clients, what, quorum)
    makers = federation.noise_makers(len(clients), quorum)
    return Estimate(request.unscaled(sums), request.noise * (len(heard) / makers) ** 0.5, heard)


def not_negative(counts: Tensor) -> Tensor:
    """The nearest such table with the same total. Clamping alone would inflate every empty cell."""
    if (total := counts.sum()) <= 0:
        return torch.zeros_like(counts)
    largest = counts.flatten().sort(descending=True).values
    cuts = (largest.cumsum(0) - total) / torch.arange(1, len(largest) + 1)
    return (counts - cuts.max()).clamp(min=0)


def group_sizes(counts: Tensor, deviation: float) -> Tensor:
    """Groups that the noise drowns are drawn towards their mean, as James and Stein would."""
    counts, faint = counts.clone(), counts < 3 * deviation
    if faint.sum() > 3:
        own = counts[faint]
        counts[faint] = own.mean().lerp(own, (1 - deviation**2 / own.var()).clamp(min=0))
    return counts.round().long().clamp(min=1)
