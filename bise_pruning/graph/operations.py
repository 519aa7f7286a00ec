"""How tensor operations carry channels from their inputs to their output."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Kind = Literal["elementwise", "spatial", "reduction", "layout"]

_NAMES: dict[Kind, str] = {
    "elementwise": """
        add radd iadd sub rsub isub mul rmul imul div truediv itruediv neg pow abs exp log sqrt
        square maximum minimum where clamp clip clamp_min relu relu6 leaky_relu elu selu celu gelu
        silu mish sigmoid tanh hardtanh hardswish hardsigmoid softplus softsign erf sin cos
        dropout dropout1d dropout2d dropout3d alpha_dropout clone contiguous to float double
        type_as detach empty_like zeros_like ones_like rand_like randn_like bernoulli
    """,
    "spatial": """
        max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d lp_pool1d lp_pool2d
        adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
        adaptive_max_pool2d adaptive_max_pool3d interpolate pad instance_norm
    """,
    "reduction": "mean sum amax amin max",
    "layout": """
        view reshape flatten squeeze unsqueeze permute transpose swapaxes movedim getitem expand
        expand_as cat concat concatenate
    """,
}
# These take only a type and a device from their tensor.
BLIND = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor")
KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


class Channels(NamedTuple):
    """Which dimension of a tensor holds channels, and the identity of each one."""

    dim: int  # counted from the end, as broadcasting does
    ids: Tensor


def after_reduction(
    channels: Channels, x: Tensor, output: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Channels | None:
    dims = kwargs.get("dim", args[1] if len(args) > 1 else None)
    if not isinstance(dims, int | tuple | list):
        return None
    reduced = {dim % x.dim() - x.dim() for dim in ([dims] if isinstance(dims, int) else dims)}
    if channels.dim in reduced:
        return None
    dropped = 0 if output.dim() == x.dim() else sum(dim > channels.dim for dim in reduced)
    return Channels(channels.dim + dropped, channels.ids)


def after_layout(
    operation: Callable[..., Any], args: Any, kwargs: Any, id_map: Callable[[Tensor], Tensor]
) -> Channels | None:
    """Replay the operation on tensors filled with channel ids, and see where the ids land."""

    def swap(value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point():
            return id_map(value)
        return [swap(item) for item in value] if isinstance(value, list | tuple) else value

    data, *rest = args
    ids = operation(swap(data), *rest, **kwargs)
    varying = [dim for dim in range(-ids.dim(), 0) if not (ids == ids.narrow(dim, 0, 1)).all()]
    if len(varying) != 1:
        return None
    (dim,) = varying
    return Channels(dim, ids.movedim(dim, -1).reshape(-1, ids.shape[dim])[0].clone())


def spread(channels: Channels, like: Tensor) -> Tensor:
    """A tensor shaped as `like` that holds each element's channel id."""
    ids = channels.ids.view(-1, *[1] * (-channels.dim - 1))
    return torch.empty(like.shape, dtype=torch.long).copy_(ids)
