"""Keep true what a model says of its own widths, such as timm's `num_features`."""

from collections.abc import Iterable

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parameter import is_lazy

from bise_pruning.graph.calling import CONVOLUTIONS, MIXING_LAYERS

Widths = dict[nn.Module, tuple[int, int]]  # in and out

_INPUTS = ("in_features", "in_channels", "in_chs")
_OUTPUTS = ("out_features", "out_channels", "out_chs", "out_dim", "output_dim")
_FEATURES = ("num_features", "head_hidden_size", "last_channel", "feature_dim", "feat_dim")


def widths_of(model: nn.Module) -> Widths:
    return {
        layer: (layer.in_features, layer.out_features)
        if isinstance(layer, nn.Linear)
        else (layer.in_channels, layer.out_channels)
        for layer in model.modules()
        if isinstance(layer, MIXING_LAYERS)
    }


def recount_layer(layer: nn.Module) -> None:
    """Bring a layer's attributes in line with its tensors."""
    if any(map(is_lazy, [*layer.parameters(), *layer.buffers()])):
        return
    if isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = layer.weight.shape
    elif isinstance(layer, CONVOLUTIONS):
        if layer.groups > 1:  # depthwise
            layer.groups = len(layer.weight)
        layer.out_channels = len(layer.weight)
        layer.in_channels = layer.weight.shape[1] * layer.groups
    elif isinstance(layer, nn.PReLU):
        layer.num_parameters = len(layer.weight)
    elif isinstance(layer, _NormBase):
        for tensor in (layer.weight, layer.running_mean):
            if tensor is not None:
                layer.num_features = len(tensor)


def recount_blocks(model: nn.Module, before: Widths) -> None:
    """An attribute follows the first layer inside that took its width, or the last that had it."""
    after = widths_of(model)

    def follow(width: int, layers: Iterable[nn.Module], sides: tuple[int, ...]) -> int:
        alike = (after[m][side] for m in layers for side in sides if before[m][side] == width)
        return next(alike, width)

    for block in model.modules():
        order, known = list(block.modules()), vars(block)
        layers = [module for module in order if module in before]
        if not layers or block in before:
            continue
        for name in (*_INPUTS, *_OUTPUTS, *_FEATURES):
            if type(width := known.get(name)) is not int:
                continue
            if name in _INPUTS:
                known[name] = follow(width, layers[:1], (0,))
            elif name in _OUTPUTS:
                known[name] = follow(width, layers[::-1], (1,))
            elif width != before[layers[0]][0]:  # or else it may count the columns of a table
                known[name] = follow(width, layers[::-1], (1, 0))
        stages = getattr(known.get("feature_info"), "info", known.get("feature_info"))  # timm's
        for stage in stages if isinstance(stages, list) else ():
            named = dict(block.named_modules())
            if isinstance(stage, dict) and "num_chs" in stage and stage.get("module") in named:
                *_, last = named[stage["module"]].modules()
                so_far = [module for module in order[: order.index(last) + 1] if module in before]
                stage["num_chs"] = follow(stage["num_chs"], so_far[::-1], (1,))
