"""A client's own linear heads: the shared one with a private correction, and one fitted alone."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from clients.node.client import Client
from clients.phases.groups import Groups
from clients.phases.head import rows_for
from fl_debias.algorithms.head import RIDGES, Rows, fit, head_of, with_head
from fl_debias.models.split import SplitModel

_CORRECTING, _ALONE = RIDGES[2::2], RIDGES[2:-1]
_TRUSTED_ROWS = 300  # with so many of its own, a client starts from half of the shared head
_BALANCED_ROWS = 100  # with rows worth so many, it takes half of a debiased stage's correction
_SHIFT_RIDGE = 1.0  # a class that a small site has not yet seen is not ruled out


class OwnModels(NamedTuple):
    personal: SplitModel
    offset: Tensor  # to its features: PRBM
    alone: SplitModel
    # For yes-or-no questions: how many weights of each head these rows decide.
    personal_freedom: Tensor | None = None
    alone_freedom: Tensor | None = None


def own_models(
    client: Client, shared: SplitModel, counts: Tensor | None, freedom: Tensor
) -> OwnModels:
    """With the federation's `counts`, they are kept from the bias as the shared head was.

    `freedom` is this client's part of the shared head's, or empty.
    """
    splits = client.data.train, client.data.validation
    train, validation = rows_for(client, [shared.features(own).cpu() for own in splits], counts)
    head, offset = head_of(shared), torch.zeros(shared.head.in_features)
    if not len(train):
        return OwnModels(shared, offset.to(shared.device), shared)
    # The shared head fits these rows already, and would leave a correction nothing to learn.
    trust = _TRUSTED_ROWS / (_TRUSTED_ROWS + len(train))
    moved = replace(train, offsets=train.offsets + train.outputs(trust * head))
    heads = torch.cat([head[None], trust * head + fit(moved, _CORRECTING, _SHIFT_RIDGE)])
    # Few validation rows cannot pick one of them, so each counts by its likelihood there.
    shares = (-validation.losses(heads).sum(1)).softmax(0)
    if counts is not None:  # the rows that go with the shortcut cannot vouch for the others
        worth = _worth_when_balanced(Groups(client, counts))
        shares *= worth / (worth + _BALANCED_ROWS)
        shares[0] += 1 - shares.sum()
    own, alone = torch.tensordot(shares, heads, 1), fit(train, _ALONE)
    best, freedoms = int(validation.losses(alone).sum(1).argmin()), []
    if len(freedom):
        added = _freedom(train, own, _CORRECTING, len(freedom))
        each = torch.cat([freedom[None], added + trust * freedom * (1 - added / len(train))])
        freedoms = [shares @ each, _freedom(train, alone[best], _ALONE, len(freedom))[best]]
    offset = torch.linalg.pinv(own[:, :-1], rtol=1e-4) @ (own - head)[:, -1]
    own[:, -1] -= own[:, :-1] @ offset
    models = with_head(shared, own), offset.to(shared.head.weight), with_head(shared, alone[best])
    return OwnModels(*models, *freedoms)


def _freedom(rows: Rows, head: Tensor, ridges: Tensor, questions: int) -> Tensor:
    """[ridges, questions]. Unlike the federation's, one client's features are correlated."""
    bends = rows.target.curvatures(rows.outputs(head) + rows.offsets, rows.labels)
    each = (bends[:, -questions:].T * len(head) / questions).sqrt().float()
    sizes = torch.stack([torch.linalg.svdvals(own[:, None] * rows.features) for own in each])
    return (1 / (1 + ridges[:, None, None] / sizes.square())).sum(2)


def _worth_when_balanced(groups: Groups) -> float:
    """Kish's effective number of rows."""
    weights = groups.weights.of(groups.data.train.codes, groups.data.train.biases)
    return float(weights.sum() ** 2 / weights.square().sum().clamp(min=1e-12))
