"""From each client's description of its data to the one schema that all of them use."""

import math
import re
from collections import Counter
from collections.abc import Mapping

from bise_pruning.samples.weights import MAX_GROUPS
from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Schema, natural_order
from fl_debias.data.inputs.aggregates import same
from fl_debias.data.inputs.arrays import array_encoding
from fl_debias.data.inputs.given import given_encoding
from fl_debias.data.inputs.pixels import image_encoding
from fl_debias.data.inputs.tabular import table_encoding
from fl_debias.data.inputs.text import text_encoding
from fl_debias.data.own.roles import is_quantity
from fl_debias.data.settings import LISTED, DataSettings
from fl_debias.data.tables.cells import category_key

MAX_CLASSES = 5000


def agree(descriptions: Mapping[str, Json], settings: DataSettings) -> Schema:
    """A client may lack a class or a bias value. Any other difference is refused by name."""
    bias_names = same(descriptions, "bias columns", lambda d: list(d["biases"]))
    labels = _labels({client: d["labels"] for client, d in descriptions.items()}, settings)
    biases = {n: _union([d["biases"][n] for d in descriptions.values()]) for n in bias_names}
    if not 2 <= len(labels) <= MAX_CLASSES:
        raise UserError(f"The label takes {len(labels):,} values; 2 to {MAX_CLASSES:,} are needed.")
    for name, values in biases.items() if settings.name in LISTED else ():
        numbers = [
            float(v.replace(",", ".")) for v in values if re.fullmatch(r"-?\d+([.,]\d+)?", v)
        ]
        if len(numbers) > 0.8 * len(values) and is_quantity(name, numbers, settings):
            raise UserError(
                f"The bias {name} takes {len(numbers)} numbers, and every client must cut them "
                f"into the same bands. Set their edges, as in data.bands={name}:40,{name}:60. "
                "If the numbers are codes, list the column in data.categorical."
            )

    inputs = {client: description["inputs"] for client, description in descriptions.items()}
    kind = same(inputs, "kind of input", lambda d: d["kind"])
    if kind == "text":
        encoding = text_encoding(inputs, settings)
    elif kind == "table":
        encoding = table_encoding(inputs, settings)
    elif kind == "given":
        shape = same(inputs, "input shape", lambda d: d["shape"])
        encoding = given_encoding(shape, same(inputs, "use of integers", lambda d: d["integers"]))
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


def _labels(clients: Mapping[str, list[str]], settings: DataSettings) -> list[str]:
    if declared := list(dict.fromkeys(settings.classes)):
        allowed = set(map(category_key, declared))
        for client, names in clients.items():
            if odd := [name for name in names if category_key(name) not in allowed]:
                raise UserError(f"Client '{client}' has labels outside data.classes: {odd[:5]}.")
        return declared
    labels = _union(list(clients.values()))
    if len(clients) > 1 and any(names != labels for names in clients.values()):
        holders = Counter(
            key for names in clients.values() for key in set(map(category_key, names))
        )
        for client, names in clients.items():
            if all(holders[category_key(name)] == 1 for name in names):
                raise UserError(
                    f"Client '{client}' differs in its labels: no other has any of {names[:5]}. "
                    "Recode them there, or list all the classes in data.classes."
                )
    return labels


def _union(lists: list[list[str]]) -> list[str]:
    """Clients may spell a value differently. Spellings that one client tells apart stay apart."""
    longest = max(lists, key=len)
    if set().union(*lists) == set(longest):  # its order is kept: bands go from low to high
        return longest
    spellings: dict[str, set[str]] = {}
    for names in lists:
        own: dict[str, set[str]] = {}
        for name in names:
            own.setdefault(category_key(name), set()).add(name)
        for key, alike in own.items():
            spellings[key] = max(spellings.get(key, set()), alike, key=len)
    return natural_order(name for alike in spellings.values() for name in alike)
