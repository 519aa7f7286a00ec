"""From each client's description of its data to the one schema that all of them use."""

import math
import re
from collections.abc import Mapping, Sequence

from bise_pruning.samples.weights import MAX_GROUPS
from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Schema, natural_order
from fl_debias.data.forms.registry import FORMS, agree_inputs
from fl_debias.data.inputs.aggregates import same, standardisation
from fl_debias.data.own.roles import is_quantity
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.cells import category_key
from fl_debias.tasks.table import TASKS

MAX_CLASSES = 5000


def agree(
    descriptions: Mapping[str, Json], settings: DataSettings, given: Schema | None = None
) -> Schema:
    """A client may lack a class or a bias value. A `given` model's inputs and outputs stay."""
    biases, audits = (_attributes(descriptions, role) for role in ("biases", "audits"))
    kind = same(descriptions, "kind of target", lambda d: d["target"]["kind"])
    has_classes = TASKS[kind].reads == "names"
    if has_classes:
        allowed = given.labels if given else list(dict.fromkeys(settings.classes))
        labels = _classes(descriptions, allowed, "the model's classes" if given else "data.classes")
    else:
        labels = same(descriptions, "label columns", lambda d: d["labels"])
    if given:
        if (kind, len(labels)) != (given.target["kind"], len(given.labels)):
            raise UserError(
                f"The model predicts {given.labels[:5]}, and the data has {labels[:5]}."
            )
        for name in biases.keys() & given.biases.keys():  # its offsets go by position
            known = set(map(category_key, given.biases[name]))
            new = [value for value in biases[name] if category_key(value) not in known]
            biases[name] = given.biases[name] + new
        schema = Schema(given.labels, biases, given.encoding, given.target, audits)
    else:
        types = {own["target"]["type"] for own in descriptions.values()}
        target = {"kind": kind, "type": types.pop() if len(types) == 1 else "str"}
        target |= number_target([0, 0.0, 0.0], []) if TASKS[kind].reads == "numbers" else {}
        schema = Schema(labels, biases, agree_encoding(descriptions, settings), target, audits)
    if (groups := math.prod(schema.group_shape)) > MAX_GROUPS:
        raise UserError(f"Labels and biases form {groups:,} groups; the limit is {MAX_GROUPS:,}.")
    return schema


def agree_encoding(descriptions: Mapping[str, Json], settings: DataSettings) -> Json:
    return agree_inputs({client: own["inputs"] for client, own in descriptions.items()}, settings)


def number_target(moments: Sequence[float], edges: list[float]) -> Json:
    _, mean, deviation = standardisation([moments])
    return {"mean": mean, "deviation": deviation, "edges": edges}


def require_banded(name: str, values: list[str], settings: DataSettings) -> None:
    numbers = [float(v.replace(",", ".")) for v in values if re.fullmatch(r"-?\d+([.,]\d+)?", v)]
    is_mostly = settings.form in FORMS and len(numbers) > 0.8 * len(values)
    if is_mostly and is_quantity(name, numbers, settings):
        raise UserError(
            f"The column {name} takes many numbers, and every client must cut them into the same "
            f"bands. Set their edges, as in data.bands={name}:40,{name}:60. If the numbers are "
            "codes, list the column in data.categorical."
        )


def _attributes(descriptions: Mapping[str, Json], role: str) -> dict[str, list[str]]:
    columns = same(descriptions, "bias columns" if role == "biases" else role, lambda d: [*d[role]])
    return {name: _union([own[role][name] for own in descriptions.values()]) for name in columns}


def _classes(descriptions: Mapping[str, Json], allowed: list[str], source: str) -> list[str]:
    keys = set(map(category_key, allowed))
    for client, own in descriptions.items() if allowed else ():
        if odd := [name for name in own["labels"] if category_key(name) not in keys]:
            raise UserError(f"Client '{client}' has labels outside {source}: {odd[:5]}.")
    labels = allowed or _union([own["labels"] for own in descriptions.values()])
    if not 2 <= len(labels) <= MAX_CLASSES:
        raise UserError(
            f"The label takes {len(labels):,} values; 2 to {MAX_CLASSES:,} are needed. A site "
            "names only the classes that many people hold, so list rare ones in data.classes."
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
