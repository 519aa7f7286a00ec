"""From a table with a row for each sample to a data set: all but the inputs."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.base.settings import did_you_mean
from fl_debias.data.dataset import Array, Column, Dataset, RawInputs, Split
from fl_debias.data.own import roles
from fl_debias.data.own.features import holds_numbers, people_column, why_unusable
from fl_debias.data.own.labels import label_headers, read_target, task_of
from fl_debias.data.partition.splits import parse_split
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.cells import Cells, category_key, decimal_style
from fl_debias.data.tables.table import Table, header_key

_SPLITS = ("set", "subset", "partition", "fold", "usage")


def settle(table: Table, data: DataSettings) -> dict[str, Any]:
    """The settings that follow from the table, to be recorded."""
    found: dict[str, Any] = {
        "data.label": data.label or label_headers(table, data)[0],
        "data.task": task_of(table, data),
        "data.split": (split := data.split or split_column(table, data)),
    }
    if data.bands or not data.bias:
        return found
    rows = np.ones(len(table), bool)  # those that are not known to be for testing
    if split:
        cells = Cells(table, split, data)
        rows &= np.array([parse_split(t) == Split.TRAIN for t in cells.values.to_pylist()])[
            cells.codes
        ]
    if data.holdout and data.client:
        clients = roles.read_clients(Cells(table, data.client, data), ~np.ones_like(rows), [])
        rows &= ~np.isin(clients.names, data.holdout)[clients.codes]
    columns = (Cells(table, name, data) for name in data.bias)
    bands = [f"{c.header}:{edge:.12g}" for c in columns for edge in roles.even_edges(c, rows)]
    return found | {"data.bands": bands}


def split_column(table: Table, data: DataSettings) -> str | None:
    taken = _headers(table, *label_headers(table, data), data.client, *data.bias, *data.ignore)
    taken |= _headers(table, *data.numeric, *data.categorical, *data.features)
    for header in table.columns:
        if header in taken or len(set(table.sample(header))) > 20:
            continue
        values = [text for text in table.columns[header].unique()[:20].to_pylist() if text] or [""]
        share, key = np.mean([parse_split(text) is not None for text in values]), header_key(header)
        is_worded = any(text.isalpha() for text in values)
        is_unsure = key == "split" and set(values) in ({"0", "1"}, {"1", "2"})
        if is_unsure and data.is_whole and data.parsing.folds_are_no_split:
            raise table.question(
                0,
                values[0],
                f"{header} does not say which rows are for testing. Translate it, as in "
                f"data.recode={header}:{min(values)}=train,{header}:{max(values)}=test.",
            )
        # A column called split is one, so that a typo in it is reported and not learnt from.
        if (key == "split" and share >= 0.5) or (
            share == 1 and {"train", "training"} & {text.casefold() for text in values}
        ):
            return header
        if key in _SPLITS and share == 1 and len(values) > 1:
            if is_worded or not data.parsing.folds_are_no_split:
                return header
            if key not in ("fold", "usage"):
                raise table.question(
                    0,
                    values[0],
                    f"{header} may say train, validation and test as 0, 1 and 2. If so, set "
                    f"data.split={header}. If not, list it in data.ignore or data.categorical.",
                )
    return None


def free_headers(table: Table, data: DataSettings) -> list[str]:
    """The columns that may be features. An audit leaves its column among them."""
    hidden = [*_in_a_role(table, data), *data.ignore, *([] if data.bias_as_feature else data.bias)]
    never = set(map(table.header, hidden))
    chosen = set(map(table.header, data.features)) or table.columns
    offered = _offered(table, data.own_mapping.features)
    return [header for header in offered if header in chosen and header not in never]


def _offered(table: Table, names: list[str] | None) -> list[str]:
    listed = table.columns if names is None else _headers(table, *names)
    return [header for header in table.columns if header in listed]


def read_rows(
    table: Table, data: DataSettings, inputs: Callable[[Table, list[str]], RawInputs]
) -> Dataset:
    _require_distinct_roles(table, data)
    notes = list(table.notes)
    labels, targets, label_type = read_target(table, data, notes)
    used = labels.codes >= 0
    if data.parsing.skips_unlabelled and not used.all():
        table = replace(table, used=used)
    dataset = Dataset(
        inputs(table, notes),
        labels,
        {name: roles.read_bias(table, name, data, notes) for name in data.bias},
        roles.read_splits(table, data.split) if data.split else None,
        roles.read_clients(Cells(table, data.client, data), used, notes) if data.client else None,
        targets=targets,
        audits={name: roles.read_audit(table, name, data, notes) for name in data.audit},
        label_type=label_type,
        candidates=cache(partial(_candidates, table, data)),
    )
    if group := _group(table, data, notes):
        groups, keys = roles.read_people(Cells(table, group, data), notes)
        if not data.group and dataset.splits is not None:  # the data's own split stands
            pairs = np.unique(groups * len(Split) + dataset.splits, return_inverse=True)[1]
            if len(np.unique(pairs[used])) > len(np.unique(groups[used])):
                notes.append(f"Warning: {data.split} puts rows of one {group} into several splits.")
            groups = pairs
        dataset = replace(dataset, groups=groups, group_keys=keys)
    return replace(dataset, notes=list(dict.fromkeys(notes)))


def _group(table: Table, data: DataSettings, notes: list[str]) -> str | None:
    if data.group or not data.parsing.groups_people:
        return _given_group(data)
    taken = _headers(table, *_in_a_role(table, data), *data.bias, *data.numeric, *data.categorical)
    if header := people_column(table, [h for h in table.columns if h not in taken], data):
        notes.append(
            f"Rows that share their '{header}' stay in one split. Name another column in "
            "data.group, or set it to none."
        )
    return header


def _given_group(data: DataSettings) -> str | None:
    return None if (data.group or "none").casefold() == "none" else data.group


def _in_a_role(table: Table, data: DataSettings) -> list[str]:
    text = [data.text] if not data.text or table.find(data.text) else data.text.split(",")
    others = data.client, data.split, _given_group(data), data.image, *text
    return [*label_headers(table, data), *filter(None, others)]


def _headers(table: Table, *names: str | None) -> set[str | None]:
    return {table.find(name) for name in names if name}


def _candidates(table: Table, data: DataSettings) -> dict[str, Column | Array]:
    found: dict[str, Column | Array] = {}
    taken = _headers(table, *_in_a_role(table, data), *data.ignore)
    for header in (h for h in _offered(table, data.own_mapping.audits) if h not in taken):
        cells = Cells(table, header, data)
        is_numeric = holds_numbers(cells, []) and header not in _headers(table, *data.categorical)
        if why_unusable(cells, is_numeric):
            continue
        with contextlib.suppress(UserError):  # a column that the model does not read stops no run
            if is_numeric and roles.needs_bands(cells):
                found[header] = cells.numbers(decimal_style([cells]), [])
            else:
                found[header] = roles.named(cells, roles.truly_missing(cells, []), [])
    return found


def _require_distinct_roles(table: Table, data: DataSettings) -> None:
    labels = label_headers(table, data)
    headers = labels + [table.header(name) for name in (data.split, *data.bias) if name]
    others = [table.header(name) for name in (data.client, _given_group(data)) if name]
    if len(set(headers)) < len(headers) or set(labels) & set(others):
        raise UserError("data.label, data.split and data.bias must name different columns.")
    for header in (*headers, *others):
        if table.find(f"{header} (2)"):
            raise UserError(f"{table.path} has two columns named '{header}'.")
    for client, mapping in data.mappings.items():
        for name in (*mapping.columns.values(), *mapping.codes, *mapping.units):
            table.header(name)
        known = Cells(table, str(data.client), data).values.to_pylist() if client else []
        if client and category_key(client) not in map(category_key, known):
            raise UserError(f"data.recode: no client is '{client}'. {did_you_mean(client, known)}")
    for entry in (*data.missing, *data.not_missing, *data.units) if data.is_whole else ():
        if name := entry.rpartition(":")[0]:
            table.header(name)
