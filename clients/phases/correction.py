"""A client's own linear heads: the shared one with a private correction, and one fitted alone."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from clients.node.client import Client
from clients.phases.head import rows_for
from fl_debias.algorithms.head import RIDGES, Rows, fit, head_of, with_head
from fl_debias.models.split import SplitModel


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
    alone = fit(train, RIDGES)
    moved = replace(train, offsets=train.offsets + train.outputs(head))
    corrected = head + fit(moved, RIDGES)
    own = _averaged(torch.cat([head[None], corrected, alone]), validation)
    offset = torch.linalg.pinv(own[:, :-1], rtol=1e-4) @ (own - head)[:, -1]
    own[:, -1] -= own[:, :-1] @ offset
    best = alone[validation.losses(alone).sum(1).argmin()]
    return OwnModels(with_head(shared, own), offset.to(shared.head.weight), with_head(shared, best))


def _averaged(heads: Tensor, validation: Rows) -> Tensor:
    chances = (-validation.losses(heads).sum(1)).softmax(0)
    return (chances[:, None, None] * heads).sum(0)
