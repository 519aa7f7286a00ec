"""From each client's description of its data to the one schema that all of them use."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from bise_pruning.weights import MAX_GROUPS
from fl_debias.data.arrays import array_encoding
from fl_debias.data.dataset import Schema, natural_order
from fl_debias.data.pixels import image_encoding
from fl_debias.data.settings import DataSettings
from fl_debias.data.tabular import table_encoding
from fl_debias.data.text import text_encoding
from fl_debias.errors import UserError
from fl_debias.storage import Json

MAX_CLASSES = 5000


def agree(descriptions: Mapping[str, Json], settings: DataSettings) -> Schema:
    """A client may lack a class or a bias value. Any other difference is refused by name."""
    bias_names = same(descriptions, "bias columns", lambda d: list(d["biases"]))
    labels = _union([d["labels"] for d in descriptions.values()])
    biases = {n: _union([d["biases"][n] for d in descriptions.values()]) for n in bias_names}
    if not 2 <= len(labels) <= MAX_CLASSES:
        raise UserError(f"The label takes {len(labels):,} values; 2 to {MAX_CLASSES:,} are needed.")

    inputs = {client: description["inputs"] for client, description in descriptions.items()}
    kind = same(inputs, "kind of input", lambda d: d["kind"])
    if kind == "text":
        encoding = text_encoding(inputs, settings)
    elif kind == "table":
        for sort in ("numeric", "categorical"):
            same({client: own[sort] for client, own in inputs.items()}, f"{sort} columns", list)
        encoding = table_encoding(inputs)
    elif kind == "array":
        shape = same(inputs, "input shape", lambda d: d["shape"])
        encoding = array_encoding(shape, list(inputs.values()))
    else:
        encoding = image_encoding(
            same(inputs, "input shape", lambda d: d["shape"]), settings.pixels
        )

    schema = Schema(labels, biases, encoding)
    if (groups := math.prod(schema.group_shape)) > MAX_GROUPS:
        raise UserError(f"Labels and biases form {groups:,} groups; the limit is {MAX_GROUPS:,}.")
    return schema


def same(descriptions: Mapping[str, Json], what: str, read: Callable[[Json], Any]) -> Any:
    values = {client: read(description) for client, description in descriptions.items()}
    ((usual, _),) = Counter(map(repr, values.values())).most_common(1)
    witness = next(client for client, value in values.items() if repr(value) == usual)
    for client, value in values.items():
        if repr(value) != usual:
            raise UserError(
                f"Client '{client}' differs in its {what}: {value}, where '{witness}' has {usual}."
            )
    return values[witness]


def _union(lists: list[list[str]]) -> list[str]:
    if all(names == lists[0] for names in lists):
        return lists[0]
    return natural_order({name for names in lists for name in names})
