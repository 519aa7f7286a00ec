"""A linear head together with its backbone, for gradients to pass through: to tune it or cut it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import dropwhile
from typing import Any, Self, TypeVar

from torch import Tensor, nn

from bise_pruning.graph.cost import count_macs, count_parameters
from fl_debias.base.errors import UserError
from fl_debias.data.backbones.backbone import OPENED, Backbone
from fl_debias.data.dataset import Schema
from fl_debias.data.inputs.joined import main_encoding
from fl_debias.models.linear import linear
from fl_debias.models.split import SplitModel

_PLACE = "extractor.0.network."
T = TypeVar("T")


class Trunk(nn.Module):
    """Its state holds only what trains. Everybody has the rest on their own disk."""

    def __init__(self, network: nn.Module, unfreeze: int | str) -> None:
        super().__init__()
        self.network = network
        for weight in _unfrozen(network, unfreeze):
            weight.requires_grad_()
        self.trained = {name for name, own in self.named_parameters() if own.requires_grad}

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)

    def train(self, mode: bool = True) -> Self:
        """The head was fitted without dropout, and to the pretrained batch statistics."""
        return super().train(False)

    def state_dict(self, *args: Any, **options: Any) -> Any:
        state = super().state_dict(*args, **options)
        for name in self._fixed():
            del state[options.get("prefix", "") + name]
        return state

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **more: Any) -> None:
        state_dict.update({prefix + name: value for name, value in self._fixed().items()})
        super()._load_from_state_dict(state_dict, prefix, *args, **more)

    def _fixed(self) -> dict[str, Tensor]:
        whole = self.network.state_dict(prefix="network.")
        return {name: value for name, value in whole.items() if name not in self.trained}


class _Centring(nn.Module):
    """No nn.Linear, so that BISE spends its search on the backbone."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.weight, self.bias = layer.parameters()

    def forward(self, features: Tensor) -> Tensor:
        return features @ self.weight.T + self.bias


def on_backbone(backbone: Backbone, outputs: int, unfreeze: int | str) -> SplitModel:
    model = linear([backbone.width], outputs)
    centring = _Centring(model.get_submodule("extractor.1"))
    return SplitModel(nn.Sequential(Trunk(backbone.network(), unfreeze), centring), model.head)


def opened(schema: Schema) -> Schema:
    if "parts" in schema.encoding:
        raise UserError(
            "A pretrained model that is unfrozen or cut reads its images or texts alone. List the "
            "other columns in data.ignore."
        )
    return replace(schema, encoding=Backbone.of(schema.encoding).opened_encoding())


def inside_backbone(named: dict[str, T]) -> dict[str, T]:
    return {name.removeprefix(_PLACE): own for name, own in named.items()}


def costs(model: nn.Module, example: Tensor, schema: Schema) -> dict[str, int]:
    """The parameters and multiply-accumulates of a prediction, a frozen backbone's included."""
    own = {"parameters": count_parameters(model), "macs": count_macs(model, example)}
    encoding = main_encoding(schema.encoding)
    before = {} if OPENED in encoding else encoding.get("backbone", {})
    return {key: count + before.get(key, 0) for key, count in own.items()}


def _unfrozen(network: nn.Module, count: int | str) -> list[nn.Parameter]:
    """From the last `count` blocks on. A vocabulary is large, and its changes would show words."""
    weights, blocks = list(network.parameters()), list(_blocks(network))
    if isinstance(count, int) and count <= len(blocks):
        first = next(blocks[-count].parameters()) if count else None
        weights = list(dropwhile(lambda weight: weight is not first, weights))
    tables = {layer.weight for layer in network.modules() if isinstance(layer, nn.Embedding)}
    return [weight for weight in weights if weight not in tables]


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of lists of modules, other than single layers."""
    for child in module.children():
        is_listed = isinstance(module, nn.ModuleList | nn.Sequential)
        if is_listed and any(list(inner.parameters()) for inner in child.children()):
            yield child
        else:
            yield from _blocks(child)
