"""FedAdam (Reddi et al., 2021): the server takes an Adam step along the clients' mean change."""

import torch
from pydantic import Field

from fl_debias.algorithms.base import Algorithm, ServerPlugin, Settings
from fl_debias.base.tensors import Tensors
from fl_debias.models.split import SplitModel


class FedAdamSettings(Settings):
    server_lr: float = Field(default=0.01, gt=0)
    """The server's rate."""
    beta1: float = Field(default=0.9, ge=0, lt=1)
    """Decay of the mean change."""
    beta2: float = Field(default=0.99, ge=0, lt=1)
    """Decay of the mean squared change."""
    tau: float = Field(default=1e-3, gt=0)
    """Added to the root of that. Smaller is more adaptive."""


class ServerAdam(ServerPlugin):
    """As in the paper, the moments get no correction for their start."""

    def __init__(self, model: SplitModel, settings: FedAdamSettings) -> None:
        # Buffers, such as BatchNorm's statistics, are only averaged.
        self.names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
        self.settings = settings

    def next_weights(self, state: Tensors, before: Tensors, mean: Tensors) -> Tensors:
        own, weights = self.settings, dict(mean)
        for name in self.names:
            change, first, second = (
                mean[name] - before[name],
                f"server/m/{name}",
                f"server/v/{name}",
            )
            if first not in state:
                state[first], state[second] = (
                    torch.zeros_like(change),
                    torch.full_like(change, own.tau**2),
                )
            state[first] = state[first].lerp(change, 1 - own.beta1)
            state[second] = state[second].lerp(change.square(), 1 - own.beta2)
            weights[name] = before[name] + own.server_lr * state[first] / (
                state[second].sqrt() + own.tau
            )
        return weights


class FedAdam(Algorithm):
    settings_type = FedAdamSettings

    def server_plugins(self, model: SplitModel) -> dict[str, ServerPlugin]:
        return {"adam": ServerAdam(model, self.settings)}
