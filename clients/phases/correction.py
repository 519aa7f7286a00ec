"""A client's own linear heads: the shared one with a private correction, and one fitted alone."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from clients.node.client import Client
from clients.phases.groups import Groups
from clients.phases.head import rows_for
from fl_debias.algorithms.head import RIDGES, fit, head_of, with_head
from fl_debias.models.split import SplitModel

_TRUSTED_ROWS = 300  # with so many of its own, a client starts from half of the shared head
_BALANCED_ROWS = 100  # with rows worth so many, it takes half of a debiased stage's correction
_SHIFT_RIDGE = 1.0  # a class that a small site has not yet seen is not ruled out


class OwnModels(NamedTuple):
    personal: SplitModel
    offset: Tensor  # to its features: PRBM
    alone: SplitModel


def own_models(client: Client, shared: SplitModel, counts: Tensor | None) -> OwnModels:
    """With the federation's `counts`, they are kept from the bias as the shared head was."""
    splits = client.data.train, client.data.validation
    train, validation = rows_for(client, [shared.features(own).cpu() for own in splits], counts)
    head, offset = head_of(shared), torch.zeros(shared.head.in_features)
    if not len(train):
        return OwnModels(shared, offset.to(shared.device), shared)
    # The shared head fits these rows already, and would leave a correction nothing to learn.
    start = head * _TRUSTED_ROWS / (_TRUSTED_ROWS + len(train))
    moved = replace(train, offsets=train.offsets + train.outputs(start))
    heads = torch.cat([head[None], start + fit(moved, RIDGES[2::2], _SHIFT_RIDGE)])
    # Few validation rows cannot pick one of them, so each counts by its likelihood there.
    own = torch.tensordot((-validation.losses(heads).sum(1)).softmax(0), heads, 1)
    if counts is not None:  # the rows that go with the shortcut cannot vouch for the others
        worth = _worth_when_balanced(Groups(client, counts))
        own = head + (own - head) * worth / (worth + _BALANCED_ROWS)
    offset = torch.linalg.pinv(own[:, :-1], rtol=1e-4) @ (own - head)[:, -1]
    own[:, -1] -= own[:, :-1] @ offset
    alone = fit(train, RIDGES[2:-1])
    best = alone[validation.losses(alone).sum(1).argmin()]
    return OwnModels(with_head(shared, own), offset.to(shared.head.weight), with_head(shared, best))


def _worth_when_balanced(groups: Groups) -> float:
    """Kish's effective number of rows."""
    weights = groups.weights.of(groups.data.train.codes, groups.data.train.biases)
    return float(weights.sum() ** 2 / weights.square().sum().clamp(min=1e-12))
