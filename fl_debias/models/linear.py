"""A linear head on fixed inputs, such as a pretrained model's features."""

import math

import torch
from torch import Tensor, nn

from fl_debias.base.errors import UserError
from fl_debias.models.split import SplitModel

MAX_INPUTS = 4096  # their second moments travel once


def linear(shape: list[int], outputs: int) -> SplitModel:
    """The extractor only centres, scales and turns the inputs. BISE prunes its directions."""
    if (size := math.prod(shape)) > MAX_INPUTS:
        raise UserError(f"model.name=linear takes {MAX_INPUTS:,} inputs at most, not {size:,}.")
    layers = nn.Linear(size, size).requires_grad_(False), nn.Linear(size, outputs)
    model = SplitModel(nn.Sequential(nn.Flatten(), layers[0]), layers[1])
    for weight in model.head.parameters():
        nn.init.zeros_(weight)
    centre(model, torch.zeros(size), torch.eye(size))
    return model


@torch.no_grad()
def centre(model: SplitModel, mean: Tensor, directions: Tensor) -> None:
    """The features become `directions @ (inputs - mean)`."""
    model.get_parameter("extractor.1.weight").copy_(directions)
    model.get_parameter("extractor.1.bias").copy_(-directions @ mean)
