"""What the search learns: mask logits and bias probes, with their optimisers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from bise_pruning.errors import BiseError
from bise_pruning.settings import SearchSettings

_SGD: dict[str, Any] = {
    "momentum": 0.9,
    "weight_decay": 1e-4,
    "dampening": 0,
    "nesterov": False,
    "maximize": False,
}
# Short memories: gradients change fast as gates close and tau falls.
_ADAM: dict[str, Any] = {
    "beta1": 0.7,
    "beta2": 0.95,
    "eps": 1e-8,
    "weight_decay": 0,
    "amsgrad": False,
    "maximize": False,
}


class Masks(nn.Module):
    """Holds no model and no data, so that a server can step it with its clients' gradients."""

    def __init__(
        self, units: int, features: int, bias_sizes: Sequence[int], settings: SearchSettings
    ) -> None:
        super().__init__()
        self.settings = settings
        self.logits = nn.Parameter(torch.full((units,), settings.initial_logit))
        self.probes = nn.ModuleList(nn.Linear(features, size) for size in bias_sizes)
        for parameter in self.probes.parameters():
            nn.init.zeros_(parameter)
        # The optimiser's state is kept in buffers, so that state_dict() is a whole checkpoint.
        self.momentum: Tensor
        self.variance: Tensor
        self.steps: Tensor
        self.register_buffer("momentum", torch.zeros(units))
        self.register_buffer("variance", torch.zeros(units))
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))
        self.probe_sizes = [parameter.numel() for parameter in self.probes.parameters()]
        self.probe_momentum: Tensor
        self.register_buffer(
            "probe_momentum", torch.zeros(sum(self.probe_sizes)), settings.probe_momentum > 0
        )
        self.best: tuple[float, Tensor] | None = None  # a validation score, and its logits

    @property
    def chosen(self) -> Tensor:
        """The logits that did best on validation data, or else the last."""
        return self.best[1] if self.best else self.logits.detach()

    def keep_if_best(self, score: float) -> None:
        if self.best is None or score >= self.best[0]:
            self.best = score, self.logits.detach().clone()

    @torch.no_grad()
    def step(self, total_steps: int) -> None:
        """Apply and clear the gradients of the logits and the probes."""
        gradient = self.logits.grad
        if gradient is None or not gradient.isfinite().all():
            raise BiseError("The mask search diverged: its gradient is not finite.")
        logits, gradients = [self.logits.data], [gradient]
        if self.settings.optimizer == "sgd":
            sgd(logits, gradients, [self.momentum], lr=self.settings.lr or 0.01, **_SGD)
        else:
            moments: Any = [self.momentum], [self.variance], [], [self.steps.float().cpu()]
            adam(logits, gradients, *moments, lr=self.settings.lr or 20 / total_steps, **_ADAM)
        self.steps += 1
        self.logits.grad = None
        self.step_probes()

    @torch.no_grad()
    def step_probes(self) -> None:
        settings, momenta = self.settings, self.probe_momentum.split(self.probe_sizes)
        for parameter, momentum in zip(self.probes.parameters(), momenta, strict=True):
            if parameter.grad is not None:
                gradient = parameter.grad + settings.probe_weight_decay * parameter
                velocity = momentum.view_as(parameter).mul_(settings.probe_momentum).add_(gradient)
                parameter.sub_(settings.probe_lr * velocity)
                parameter.grad = None
