"""Random changes of an image's geometry. None touches colour or texture, where a bias may lie."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated

import torch
from pydantic import AfterValidator
from torch import Tensor
from torch.nn import functional

from bise_pruning.samples.indexed import Samples
from fl_debias.base.errors import UserError
from fl_debias.base.imports import import_attribute
from fl_debias.base.settings import one_of

_KINDS = ("none", "flip", "crop-flip", "affine")
# One of those, or a user's module:function from a batch of inputs to another.
Augmentation = Annotated[str, AfterValidator(lambda k: k if ":" in k else one_of(k, _KINDS))]


def augmented(samples: Samples, kind: Augmentation) -> Samples:
    if kind == "none":
        return samples
    change = partial(_users, import_attribute(kind), kind) if ":" in kind else partial(_ours, kind)
    return replace(samples, fetch=lambda indices: change(samples.fetch(indices)))


def _ours(kind: str, images: Tensor) -> Tensor:
    if images.ndim != 4:
        raise UserError(f"augment={kind} needs images, not inputs of shape {[*images.shape[1:]]}.")
    return {"flip": _flip, "crop-flip": _crop_and_flip, "affine": _affine}[kind](images)


def _users(function: Callable[[Tensor], Tensor], name: str, batch: Tensor) -> Tensor:
    promise = f"augment={name} must take a batch of shape {[*batch.shape]} and return one like it."
    try:
        changed = function(batch)
    except Exception as error:
        raise UserError(f"{promise} It raised {error!r}") from error
    if not isinstance(changed, Tensor) or changed.shape != batch.shape:
        raise UserError(f"{promise} It gave {getattr(changed, 'shape', type(changed).__name__)}.")
    return changed.to(batch)


def _beside(images: Tensor, drawn: Tensor) -> Tensor:
    """Draws are made on the CPU, so that every device gets the same ones."""
    return drawn.to(images.device, non_blocking=True)


def _flip(images: Tensor) -> Tensor:
    return torch.where(
        _beside(images, torch.rand(len(images), 1, 1, 1) < 0.5), images.flip(3), images
    )


def _crop_and_flip(images: Tensor, padding: int = 4) -> Tensor:
    count, _, height, width = images.shape
    padded = functional.pad(images, [padding] * 4).permute(0, 2, 3, 1)
    top, left = torch.randint(2 * padding + 1, (2, count, 1, 1))
    rows, columns = top + torch.arange(height)[:, None], left + torch.arange(width)
    at = tuple(_beside(images, i) for i in (torch.arange(count)[:, None, None], rows, columns))
    return _flip(padded[at].permute(0, 3, 1, 2))


def _affine(images: Tensor) -> Tensor:
    """Turn by up to 11 degrees, scale by up to 10% and shift by up to 6% of the side."""
    angle, scale, right, down = torch.rand(4, len(images)) * 2 - 1
    cos, sin = (1 + 0.1 * scale) * (0.2 * angle).cos(), (1 + 0.1 * scale) * (0.2 * angle).sin()
    matrices = torch.stack([cos, -sin, 0.12 * right, sin, cos, 0.12 * down], dim=1).view(-1, 2, 3)
    grid = functional.affine_grid(
        _beside(images, matrices), list(images.shape), align_corners=False
    )
    moved = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return moved.contiguous(memory_format=torch.channels_last)
