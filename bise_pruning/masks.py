"""What the search learns: mask logits and bias probes, with their optimisers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bise_pruning.errors import BiseError
from bise_pruning.settings import SearchSettings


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

    @torch.no_grad()
    def step(self, total_steps: int) -> None:
        """Apply and clear the gradients of the logits and the probes."""
        gradient = self.logits.grad
        if gradient is None or not gradient.isfinite().all():
            raise BiseError("The mask search diverged: its gradient is not finite.")
        self.steps += 1
        if self.settings.optimizer == "sgd":
            self.momentum.mul_(0.9).add_(gradient + 1e-4 * self.logits)
            self.logits.sub_((self.settings.lr or 0.01) * self.momentum)
        else:
            # Short memories: gradients change fast as gates close and tau falls.
            first, second, steps = 0.7, 0.95, int(self.steps)
            self.momentum.lerp_(gradient, 1 - first)
            self.variance.lerp_(gradient.square(), 1 - second)
            scale = self.variance.sqrt() / math.sqrt(1 - second**steps) + 1e-8
            lr = self.settings.lr or 20 / total_steps
            self.logits.sub_(lr * self.momentum / (1 - first**steps) / scale)
        self.logits.grad = None
        self.step_probes()

    @torch.no_grad()
    def step_probes(self) -> None:
        for parameter in self.probes.parameters():
            if parameter.grad is not None:
                parameter.sub_(self.settings.probe_lr * parameter.grad)
                parameter.grad = None
