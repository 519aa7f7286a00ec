"""What makes a client's reply unusable."""

import math
from collections.abc import Mapping, Sequence

from fl_debias.base.tensors import Tensors
from fl_debias.protocol.wire import Packet


class BadReply(Exception):
    """The reply is left out of its round; the message says why."""


def shapes_of(tensors: Tensors) -> dict[str, Sequence[int]]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def require_tensors(
    reply: Packet, section: str, shapes: Mapping[str, Sequence[int]], all_of_them: bool = True
) -> None:
    tensors = reply.sections.setdefault(section, {})
    if odd := (tensors.keys() ^ shapes.keys() if all_of_them else tensors.keys() - shapes.keys()):
        raise BadReply(f"its {section} has a missing or unexpected entry, '{min(odd)}'.")
    for name, tensor in tensors.items():
        if list(tensor.shape) != list(shapes[name]):
            raise BadReply(f"'{name}' has shape {list(tensor.shape)}, not {list(shapes[name])}.")
        # Any NaN or infinity reaches an extreme, and finding those takes a single pass.
        if (
            tensor.is_floating_point()
            and tensor.numel()
            and not all(map(math.isfinite, tensor.aminmax()))
        ):
            raise BadReply(f"'{name}' holds NaN or infinite values.")


def require_description(reply: Packet) -> None:
    match reply.fields:
        case {
            "name": str(),
            "description": {
                "labels": [*labels],
                "biases": dict(),
                "inputs": {"kind": str()},
                "sizes": [int(train), int(validation), int(test)],
            },
        } if train > 0 <= min(validation, test) and all(isinstance(n, str) for n in labels):
            return
    raise BadReply("its description of its data is impossible.")


def require_numbers(reply: Packet, *names: str) -> None:
    for name in names:
        value = reply.fields.get(name)
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise BadReply(f"its {name} is not a finite number.")


def require_scores(reply: Packet, group_shape: Sequence[int], sizes: Sequence[int]) -> None:
    """Counts of hits must be possible for a client whose splits have `sizes` rows."""
    groups, (_, validation, test) = (2, *group_shape), sizes
    shapes = {"test": groups, "validation": groups, "personal": (2,), "floor": (2,)}
    require_tensors(reply, "counts", shapes | {"predicted": group_shape}, all_of_them=False)
    for name, table in reply.sections["counts"].items():
        hits, totals = (table, table) if name == "predicted" else table
        size = validation if name == "validation" else test
        if totals.sum() != size or (hits < 0).any() or (hits > totals).any():
            raise BadReply(f"its {name} counts are impossible for {size} samples.")
