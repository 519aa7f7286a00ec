"""FedProx (Li et al., 2020): local training is pulled towards the global weights."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from fl_debias.algorithms.base import Algorithm, Plugin, Settings, Step
from fl_debias.base.tensors import Tensors
from fl_debias.models.split import SplitModel


class FedProxSettings(Settings):
    mu: float = Field(default=0.01, ge=0)
    """The loss gains mu / 2 times the squared distance to the global weights."""


class Proximal(Plugin):
    def __init__(self, mu: float) -> None:
        super().__init__()
        self.mu = mu

    def begin(self, model: SplitModel, broadcast: Tensors, seed: int) -> None:
        self.anchor = [parameter.detach().clone() for parameter in model.parameters()]

    def penalty(self, step: Step) -> Tensor:
        pairs = zip(step.model.parameters(), self.anchor, strict=True)
        squares = [functional.mse_loss(now, start, reduction="sum") for now, start in pairs]
        return self.mu / 2 * torch.stack(squares).sum()


class FedProx(Algorithm):
    settings_type = FedProxSettings

    def plugins(self, model: SplitModel) -> dict[str, Plugin]:
        return {"proximal": Proximal(self.settings.mu)}
