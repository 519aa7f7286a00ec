"""Two ways to make features say less about the bias, in any model, through hooks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from bise_pruning.graph.calling import CONVOLUTIONS

TEMPERATURE = 0.07
# Of Beta(a, a), which says how much of its own statistics an image keeps: mostly all or none.
MIXING_CONCENTRATION = 0.1


def contrastive_loss(features: Tensor, codes: Tensor, biases: Tensor) -> Tensor:
    """Hong and Yang's: among the batch, pick out those with one's answer and another bias value."""
    unit = functional.normalize(features.float(), dim=1)
    itself = torch.eye(len(unit), dtype=torch.bool, device=unit.device)
    log_chances = (unit @ unit.T / TEMPERATURE).masked_fill(itself, -1e4).log_softmax(1)
    differ, losses = (biases[:, None] != biases).any(2), []
    for own in codes.reshape(len(codes), -1).T:
        partners = (own[:, None] == own) & (own >= 0) & differ
        each = -(log_chances * partners).sum(1) / partners.sum(1).clamp(min=1)
        losses.append(each.sum() / partners.any(1).sum().clamp(min=1))
    return torch.stack(losses).mean()


def mix_statistics(maps: Tensor, share: float) -> Tensor:
    """MixStyle: move a share of the samples' channel means and deviations towards another's."""
    count, sides = len(maps), tuple(range(2, maps.dim()))
    # Drawn on the CPU, so that every device gets the same.
    taken = torch.distributions.Beta(MIXING_CONCENTRATION, MIXING_CONCENTRATION).sample((count,))
    taken = (taken * (torch.rand(count) < share)).to(maps).view(-1, 1, *[1] * len(sides))
    other = torch.randperm(count).to(maps.device)
    with torch.no_grad():
        mean = maps.mean(sides, keepdim=True)
        deviation = ((maps - mean).square_().mean(sides, keepdim=True) + 1e-6).sqrt()
        scale = deviation.lerp(deviation[other], taken) / deviation
        shift = mean.lerp(mean[other], taken) - mean * scale
    return torch.addcmul(shift, maps, scale)


def convolutions(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, CONVOLUTIONS)]


@contextmanager
def mixing(model: nn.Module, share: float) -> Iterator[None]:
    """For one forward pass: mix after whichever convolution is called first."""
    with ExitStack() as hooks:

        def mix(layer: nn.Module, args: tuple[Tensor], maps: Tensor) -> Tensor:
            hooks.close()
            return mix_statistics(maps, share)

        for layer in convolutions(model) if share else []:
            hooks.enter_context(layer.register_forward_hook(mix))
        yield


@contextmanager
def features_into(head: nn.Module) -> Iterator[list[Tensor]]:
    """A list that gains [batch, features] whenever the head is called."""
    seen: list[Tensor] = []

    def keep(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        x = args[0] if args else kwargs["input"]
        x = x.movedim(-1, 1) if isinstance(layer, nn.Linear) else x
        seen.append(x.flatten(2).mean(2) if x.dim() > 2 else x)

    with head.register_forward_pre_hook(keep, with_kwargs=True):
        yield seen
