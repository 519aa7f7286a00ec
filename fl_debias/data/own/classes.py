"""The names of a Dataset's classes. Each ImageFolder numbers its own, so numbers may differ."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Array


def class_name(part: Any, index: int, label: Array) -> Array:
    """The label as it is, where the Dataset has no names or may have numbered them anew."""
    while isinstance(part, Subset | ConcatDataset):
        if isinstance(part, Subset):
            part, index = part.dataset, int(part.indices[index])
        else:
            at = int(np.searchsorted(part.cumulative_sizes, index, side="right"))
            part, index = part.datasets[at], index - [0, *part.cumulative_sizes][at]
    if label.ndim or label.dtype.kind not in "iu" or int(label) not in (names := _names(part)):
        return label
    change = getattr(part, "target_transform", None)
    if change and any(np.ravel(change(number)).tolist() != [number] for number in names):
        return label
    return np.array(names[int(label)])


def require_same_classes(parts: Mapping[str | None, Any]) -> None:
    """For labels that stayed numbers, because a user's own class wraps the one with the names."""
    inner = {
        client: names
        for client, part in parts.items()
        for wrapped in getattr(part, "__dict__", {}).values()
        if not getattr(wrapped, "target_transform", None) and (names := _names(wrapped))
    }
    for client, names in inner.items():
        if names != (usual := next(iter(inner.values()))):
            raise UserError(
                f"The Datasets number different classes: '{client}' has {[*names.values()][:10]}, "
                f"and another {[*usual.values()][:10]}. Let each item give its class's name."
            )


def _names(part: Any) -> dict[int, str]:
    if isinstance(numbers := getattr(part, "class_to_idx", None), Mapping):
        names = {number: str(name) for name, number in numbers.items()}
        return names if len(names) == len(numbers) else {}  # several folders share a number
    classes = getattr(part, "classes", None)
    return dict(enumerate(map(str, classes))) if isinstance(classes, list | tuple) else {}
