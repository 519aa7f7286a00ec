"""Named tensors, the form that weights take in messages and on disk."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

Tensors = dict[str, Tensor]


def snapshot(module: nn.Module) -> Tensors:
    """A module's state, copied to the CPU."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in module.state_dict().items()
    }


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def section(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """The inverse of `prefixed`."""
    start = f"{prefix}/"
    return {k.removeprefix(start): v for k, v in tensors.items() if k.startswith(start)}


class WeightedMean:
    """A running mean of named tensors, in constant memory. Add them in a fixed order."""

    def __init__(self) -> None:
        self.total = 0.0
        self._sums: Tensors = {}
        self._dtypes: dict[str, torch.dtype] = {}

    def add(self, tensors: Mapping[str, Tensor], weight: float) -> None:
        for name, tensor in tensors.items():
            if name not in self._sums:
                self._sums[name] = torch.zeros_like(tensor, dtype=torch.float64)
                self._dtypes[name] = tensor.dtype
            self._sums[name].add_(tensor, alpha=weight)
        self.total += weight

    def result(self) -> Tensors:
        """In the dtypes that came in, so that BatchNorm's counter stays an integer."""
        means = {name: total / self.total for name, total in self._sums.items()}
        return {
            name: (mean if self._dtypes[name].is_floating_point else mean.round()).to(
                self._dtypes[name]
            )
            for name, mean in means.items()
        }
