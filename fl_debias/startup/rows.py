"""A client's rows under the agreed schema, where some of its values could not be named."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fl_debias.base import seeds
from fl_debias.data.dataset import Array, ClientData, Column, Schema, Shard
from fl_debias.data.tables.cells import MISSING

OTHER = "(other)"


def only_at(site: str) -> str:
    """Stands for the values that no other client has."""
    return f"(only at {site})"


def all_rows(shard: Shard) -> Array:
    return np.concatenate([shard.train, shard.validation, shard.test])


def is_unnamed(column: Column, agreed: list[str], rows: Array) -> Array:
    return column.respelled(agreed).recode(rows, agreed).numpy() < 0


def usable(shard: Shard, schema: Schema, is_private: bool, seed: int) -> Shard:
    """Without the rows of a class that has no name. Under an epsilon, with one row a person."""
    dataset, rows = shard.dataset, all_rows(shard)
    stays, notes = rows, []
    if schema.task.reads == "names":
        stays = rows[~is_unnamed(dataset.labels, schema.labels, rows)]
        if len(stays) < len(rows):
            codes = np.unique(dataset.labels.codes[np.setdiff1d(rows, stays)])
            notes.append(
                f"Warning: {len(rows) - len(stays):,} rows are left out, since too few people hold "
                f"their labels: {[dataset.labels.names[code] for code in codes[:5]]}. To use them, "
                "list all the classes in data.classes."
            )
    if is_private and len(each := _one_of_each_person(shard, stays, seed)) < len(stays):
        notes.append(
            f"privacy.epsilon protects whole people, so one row of each is used: {len(each):,} of "
            f"{len(stays):,}."
        )
        stays = each
    if not notes:
        return shard
    splits = (own[np.isin(own, stays)] for own in (shard.train, shard.validation, shard.test))
    return Shard(replace(dataset, notes=[*dataset.notes, *notes]), *splits)


def _one_of_each_person(shard: Shard, rows: Array, seed: int) -> Array:
    """Which one depends on that person's rows alone."""
    dataset = shard.dataset
    if dataset.groups is None:
        return rows
    lots = [seeds.derive(seed, dataset.inputs.content(row).hex()) for row in rows.tolist()]
    drawn = rows[np.lexsort([rows, np.array(lots, np.uint64)])]
    return drawn[np.unique(dataset.groups[drawn], return_index=True)[1]]


def encoded(shard: Shard, schema: Schema, site: str) -> ClientData:
    """A value without a name joins its stand-in. Under an epsilon there may be none to join."""

    def renamed(columns: dict[str, Column], agreed: dict[str, list[str]]) -> dict[str, Column]:
        found = {}
        for title, names in agreed.items():
            column = columns[title].respelled(names)
            spare = next(name for name in (only_at(site), OTHER, names[0]) if name in names)
            found[title] = replace(column, names=[n if n in names else spare for n in column.names])
        return found

    dataset = shard.dataset
    biases, audits = renamed(dataset.biases, schema.biases), renamed(dataset.audits, schema.audits)
    return replace(shard, dataset=replace(dataset, biases=biases, audits=audits)).encode(schema)


def candidate_codes(shard: Shard, schema: Schema, rows: Array) -> Tensor:
    """[rows, candidates]: each row's place among the agreed values."""
    codes = torch.empty(len(rows), len(schema.candidates), dtype=torch.long)
    columns = shard.dataset.candidates() if schema.candidates else {}
    for at, (title, names) in enumerate(schema.candidates.items()):
        if isinstance(own := columns[title], Column):
            found = own.respelled(names).recode(rows, names)
            codes[:, at] = found.where(found >= 0, len(names) - 1)
        else:
            gap = names.index(MISSING) if MISSING in names else 0
            bands = np.digitize(own[rows], schema.bands[title])
            codes[:, at] = torch.from_numpy(np.where(np.isnan(own[rows]), gap, bands))
    return codes
