"""What a trace cannot tell from the channels: layers that resist a cut, and dead ends."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from bise_pruning.graph.calling import CONVOLUTIONS, MIXING_LAYERS
from bise_pruning.graph.copies import tied_layers

LAYERS = (*MIXING_LAYERS, _NormBase, nn.PReLU)  # those that can be sliced


def find_obstacles(model: nn.Module) -> dict[str, str]:
    """By name, each layer that cannot be sliced after all, and what it is."""
    tied, obstacles = tied_layers(model), {}
    for name, layer in model.named_modules():
        if not isinstance(layer, LAYERS):
            continue
        if {key for key, _ in layer.named_parameters()} - {"weight", "bias"}:
            obstacles[name] = "reparametrised layer (weight_norm or the like)"
        elif layer in tied:
            obstacles[name] = "layer with tied weights"
        elif isinstance(layer, CONVOLUTIONS) and layer.groups > 1:
            depthwise = layer.groups == layer.in_channels == layer.out_channels
            obstacles |= {} if depthwise else {name: "grouped convolution"}
    return obstacles


def leading_to(output: Tensor) -> set[Any]:
    """The nodes of autograd's graph that `output` depends on."""
    nodes: set[Any] = set()
    waiting: list[Any] = [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return nodes
