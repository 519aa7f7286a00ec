"""Steer the masks to a size, and to widths that kernels like. It needs no model and no data.

Each unit is charged for the parameters or the arithmetic that it costs. The price is found anew
each round, as the one at which the masks keep to a falling allowance.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from bise_pruning.errors import BiseError
from bise_pruning.graph.structure import Structure
from bise_pruning.search.masks import Masks
from bise_pruning.settings import SearchSettings

# Shares of the search: the allowance stops falling, and the masks begin to meet it exactly.
RAMP, SETTLED = 0.6, 0.75
LARGEST_MOVE = 1.0  # of a logit, in a round
_SHUT = -1e-6


class Budget:
    def __init__(self, structure: Structure, settings: SearchSettings) -> None:
        self.structure, self.settings = structure, settings
        self.targets = {
            measure: share
            for measure, share in enumerate((settings.sparsity, settings.mac_sparsity))
            if share is not None
        }

    def require_reachable(self) -> None:
        if not self.targets:
            return
        least = self.structure.shares(self._mask(-torch.ones(self.structure.units)))
        for measure, share in self.targets.items():
            if share > (most := 1 - float(least[measure])):
                raise BiseError(
                    f"{('sparsity', 'mac_sparsity')[measure]}={share} is out of reach: at most "
                    f"{int(100 * most)}% can go, as some channels cannot be removed."
                )

    @torch.no_grad()
    def steer(self, masks: Masks, round_: int) -> None:
        """After the round's steps."""
        logits, done = masks.logits.detach().cpu(), round_ / self.settings.rounds
        if self.targets:
            logits = self._charged(logits, masks.variance.cpu(), round_)
        masks.logits.copy_(self.settled(logits) if done > SETTLED else logits)

    def settled(self, logits: Tensor) -> Tensor:
        """With the units nearest to 0 flipped, so that the mask meets the targets and widths."""
        if not self.targets and self.settings.multiple == 1:
            return logits
        scores = logits.detach().cpu()
        if self.targets:
            scores = self._ranks(scores)
        keep = self._mask(scores).to(logits.device)
        return torch.where(keep, logits.clamp(min=0), logits.clamp(max=_SHUT))

    def best_for_the_cost(self, worth: Tensor) -> Tensor:
        """The mask that meets the targets with the units that are worth most for what they cost."""
        costs = self._costs(torch.ones_like(worth), 1).clamp(min=1e-30)
        return self._mask(self._ranks(worth / costs))

    def _ranks(self, scores: Tensor) -> Tensor:
        """Counted from the worst unit that may stay."""
        order = scores.argsort(stable=True).argsort().float()
        return order - _least(lambda x: self._excess(self._mask(order - x), 1) <= 0, 0, len(order))

    def _charged(self, logits: Tensor, variance: Tensor, round_: int) -> Tensor:
        tau, ramp = self.settings.tau(round_), round_ / (RAMP * self.settings.rounds)
        progress = 1 - max(0, 1 - ramp) ** 2

        def opened(logits: Tensor) -> Tensor:
            is_random = self.settings.gates == "random"
            return torch.sigmoid(logits / tau) if is_random else (logits >= 0).float()

        if self._excess(opened(logits), progress) <= 0:
            return logits
        # What a cost in the loss would do to the logits, up to its weight.
        soft = torch.sigmoid(logits / tau)
        pull = self._costs(opened(logits), progress) * (soft * (1 - soft)).clamp(min=1e-4)
        if self.settings.optimizer == "adam":
            pull /= variance.sqrt() + 1e-8
        pull /= pull.mean().clamp(min=1e-30)

        def charged(log_price: float) -> Tensor:
            return logits - (10**log_price * pull).clamp(max=LARGEST_MOVE)

        return charged(_least(lambda x: self._excess(opened(charged(x)), progress) <= 0, -10, 6))

    def _costs(self, gates: Tensor, progress: float) -> Tensor:
        with torch.enable_grad():
            return torch.autograd.grad(self._excess(gates.requires_grad_(), progress), gates)[0]

    def _excess(self, gates: Tensor, progress: float) -> Tensor:
        """Over the tightest allowance, `progress` of the way to the targets."""
        shares = self.structure.shares(gates)
        return torch.stack([shares[m] - 1 + progress * s for m, s in self.targets.items()]).max()

    def _mask(self, scores: Tensor) -> Tensor:
        keep, multiple = self.structure.mask(scores), self.settings.multiple
        parts = zip(
            self.structure.split(keep).values(), self.structure.split(scores).values(), strict=True
        )
        for group, (kept, own) in zip(self.structure.groups, parts, strict=True):
            # An attention head is one unit, and already many channels wide.
            if 1 < multiple < group.size == len(group.slices[0].positions):
                widths = torch.tensor([group.size, *range(multiple, group.size, multiple)[::-1]])
                width = widths[(widths - kept.sum()).abs().argmin()]
                kept.copy_(own.argsort(descending=True, stable=True).argsort() < width)
        return keep


def _least(holds: Callable[[float], bool | Tensor], low: float, high: float) -> float:
    """By bisection; `high` if it holds nowhere."""
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
