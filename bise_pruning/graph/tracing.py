"""Follow every channel through a forward pass, to learn which must be removed together.

Each output channel of a linear or convolutional layer gets an id. Ids that meet in a sum or a
product are merged. An id that reaches an operation we do not know is pinned, and never removed.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import scipy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bise_pruning.graph import operations
from bise_pruning.graph.calling import MIXING_LAYERS, Inputs, call, fresh, logits_of, tensors_in
from bise_pruning.graph.obstacles import LAYERS, find_obstacles, leading_to
from bise_pruning.graph.operations import Channels
from bise_pruning.graph.structure import ChannelGroup, LayerSize, Side, Slice

_FIXED = 0  # the id of channels that no layer made, such as the model's inputs


class Trace(TorchFunctionMode):
    """The record of `model(example)` in both modes. It changes `model`: pass a copy."""

    def __init__(self, model: nn.Module, example: Inputs) -> None:
        super().__init__()
        self.obstacles = find_obstacles(model)
        self._uses: Counter[str] = Counter()  # of each layer's weights
        self._pairs: Counter[str] = Counter()  # of the tokens that enter each layer
        self._nodes: list[tuple[str, Any]] = []  # each linear or convolutional call, in autograd
        self._names = {module: name for name, module in model.named_modules()}
        self._merged = scipy.cluster.hierarchy.DisjointSet([_FIXED])
        self._pins = {_FIXED: "is tied to channels that cannot be removed"}
        self._sides: dict[tuple[str, Side], Tensor] = {}
        self._producers: set[str] = set()
        # Holding each tensor keeps Python from reusing its id().
        self._channels: dict[int, tuple[Tensor, Channels]] = {}
        self._depth = 0  # of the layers that are running
        for layer in self._names:
            if isinstance(layer, LAYERS):
                layer.register_forward_pre_hook(self._enter_layer)
                layer.register_forward_hook(self._leave_layer, with_kwargs=True)
        with self:
            self.logits = logits_of(model, fresh(example))
        self._pin([self.logits], "is tied to the logits")
        # In order: the layers that eval mode calls, and those that the logits have a gradient for.
        self.called = [name for name, _ in self._nodes]
        self.sizes = [self._size(layer) for layer in self._names if isinstance(layer, LAYERS)]
        self.pairs = self._pairs.copy()
        self.nodes = leading_to(self.logits)
        self.deciding = [name for name, node in self._nodes if node in self.nodes]
        self._channels.clear()

        # A branch that only training takes must lose the same channels.
        model.train()
        self.trains = False  # it may want more than inputs for that
        with suppress(Exception), self, torch.no_grad():
            call(model, fresh(example))
            self.trains = True
        self._channels.clear()
        self._nodes.clear()

    def feeds_another_layer(self, name: str) -> bool:
        made = set(self._units(self._sides.get((name, "out"), torch.empty(0))))
        consumed = (ids for (_, side), ids in self._sides.items() if side == "in")
        return any(made.intersection(self._units(ids)) for ids in consumed)

    def groups(self, head: str | None) -> tuple[list[ChannelGroup], dict[str, str]]:
        """The removable groups, and why each other layer keeps all its outputs."""
        pins = {self._merged[id_]: why for id_, why in reversed(self._pins.items())}
        places: dict[int, list[tuple[str, Side, int]]] = defaultdict(list)
        for (layer, side), ids in self._sides.items():
            for position, unit in enumerate(self._units(ids)):
                places[unit].append((layer, side, position))

        left_whole = {name: f"it is a {what}" for name, what in self.obstacles.items()}
        for layer, name in self._names.items():
            if isinstance(layer, MIXING_LAYERS) and (name, "out") not in self._sides:
                left_whole.setdefault(name, "the forward pass does not call it")
        left_whole.pop(head or "", None)
        deciding = set(self.deciding)
        by_producers: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for unit, found in places.items():
            producers = [n for n, side, _ in found if side == "out" and n in self._producers]
            if head in producers:
                continue
            if unit in pins or not any(side == "in" and n in deciding for n, side, _ in found):
                why = pins.get(unit, "feeds no layer whose gradient reaches the logits")
                for name in producers:
                    own = self._pins.get(int(self._sides[name, "out"][0]))
                    left_whole[name] = f"its output {own or why}"
            else:
                by_producers[tuple(dict.fromkeys(producers))].append(unit)

        groups: dict[str, ChannelGroup] = {}
        for names, units in by_producers.items():
            slices: dict[tuple[str, Side], Slice] = {}
            for number, unit in enumerate(units):
                for layer, side, position in places[unit]:
                    piece = slices.setdefault((layer, side), Slice(layer, side, [], []))
                    piece.positions.append(position)
                    piece.units.append(number)
            name = " + ".join(names) if names[0] in groups else names[0]
            groups[name] = ChannelGroup(name, len(units), list(slices.values()))
        return list(groups.values()), left_whole

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        name = getattr(func, "__name__", "unknown").strip("_")
        if self._depth or name in operations.BLIND:
            return output
        inputs = list(tensors_in([args, kwargs]))[: 1 if name == "type_as" else None]
        result = next(tensors_in(output), None)
        traced = [x for x in inputs if id(x) in self._channels]
        if not traced or (result is None and name not in ("setitem", "numpy", "tolist")):
            return output

        x, channels = self._channels[id(traced[0])]
        kind, after = operations.KINDS.get(name), None
        if result is None or not args:
            pass
        elif kind == "elementwise":
            after = self._merge_operands(channels, inputs)
        elif kind == "spatial" and result.shape[channels.dim] == len(channels.ids):
            after = channels if name == "pad" or channels.dim == 1 - x.dim() else None
        elif kind == "reduction":
            after = operations.after_reduction(channels, x, result, args, kwargs)
        elif kind == "layout":
            after = operations.after_layout(func, args, kwargs, self._id_map)
            if after and not torch.isin(channels.ids, after.ids).all():
                after = None  # a fixed slice would take other channels once some are gone
        if after and result is not None:
            self._channels[id(result)] = result, after
        else:
            self._pin(traced, f"passes through {name}")
        return output

    def _enter_layer(self, layer: nn.Module, args: Any) -> None:
        self._depth += 1

    def _leave_layer(self, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._depth == 1:
            self._follow(layer, next(tensors_in([args, kwargs])), next(tensors_in(output)))
        self._depth -= 1

    def _follow(self, layer: nn.Module, x: Tensor, output: Tensor) -> None:
        name = self._names[layer]
        dim = -1 if isinstance(layer, nn.Linear) else 1 - x.dim()
        after = self._channels[id(x)][1] if id(x) in self._channels else None
        if isinstance(layer, MIXING_LAYERS):
            self._nodes.append((name, output.grad_fn))
            self._uses[name] += output.numel() // output.shape[dim]
            self._pairs[name] += x.shape[:-1].numel() * x.shape[-2:-1].numel()
        if isinstance(layer, nn.PReLU) and layer.num_parameters == 1:
            pass
        elif obstacle := self.obstacles.get(name):
            self._pin([x], f"enters the {obstacle} '{name}'")
            after = None
        else:
            if after and after.dim != dim:
                self._pin([x], f"enters '{name}' along another dimension")
                after = None
            ids = after.ids if after else torch.full((x.shape[dim],), _FIXED)
            if isinstance(layer, MIXING_LAYERS) and getattr(layer, "groups", 1) == 1:
                self._record(name, "in", ids)
                self._producers.add(name)
                ids = self._new_ids(output.shape[dim])
                after = Channels(dim, ids) if len(ids) > 1 else None
            self._record(name, "out", ids)
        if after:
            self._channels[id(output)] = output, after

    def _size(self, layer: nn.Module) -> LayerSize:
        name, weight = self._names[layer], getattr(layer, "weight", None)
        vectors = sum(parameter.dim() == 1 for parameter in layer.parameters())
        if isinstance(layer, MIXING_LAYERS) and isinstance(weight, Tensor):
            outputs, inputs = weight.shape[:2]
            return LayerSize(name, inputs, outputs, weight[0, 0].numel(), vectors, self._uses[name])
        return LayerSize(name, 0, 0 if weight is None else len(weight), 0, vectors, 0)

    def _record(self, layer: str, side: Side, ids: Tensor) -> None:
        # A layer that is called twice must lose the same positions in both calls.
        self._merge(self._sides.setdefault((layer, side), ids), ids)

    def _merge_operands(self, channels: Channels, operands: list[Tensor]) -> Channels | None:
        for x in operands:
            if id(x) in self._channels:
                other = self._channels[id(x)][1]
                if other.dim != channels.dim:
                    return None
                self._merge(channels.ids, other.ids)
            elif x.dim() >= -channels.dim and x.shape[channels.dim] > 1:
                self._merge(channels.ids, torch.full_like(channels.ids, _FIXED))
        return channels

    def _merge(self, ids: Tensor, others: Tensor) -> None:
        if ids is not others:
            for one, other in zip(ids.tolist(), others.tolist(), strict=True):
                self._merged.merge(one, other)

    def _pin(self, tensors: list[Tensor], why: str) -> None:
        for x in tensors:
            if id(x) in self._channels:
                for id_ in self._channels[id(x)][1].ids.tolist():
                    self._pins.setdefault(id_, why)

    def _new_ids(self, count: int) -> Tensor:
        ids = range(len(self._merged), len(self._merged) + count)
        for id_ in ids:
            self._merged.add(id_)
        return torch.tensor(ids)

    def _units(self, ids: Tensor) -> list[int]:
        return [self._merged[id_] for id_ in ids.tolist()]

    def _id_map(self, x: Tensor) -> Tensor:
        if id(x) in self._channels:
            return operations.spread(self._channels[id(x)][1], x)
        return torch.full(x.shape, _FIXED)
