"""Train mode for a model of which the user froze a part."""

from torch import nn
from torch.nn.modules.batchnorm import _NormBase


def train_mode(model: nn.Module) -> None:
    """A frozen normalisation layer keeps its statistics too."""
    for layer in model.train().modules():
        if isinstance(layer, _NormBase) and layer.affine and not layer.weight.requires_grad:
            layer.eval()
