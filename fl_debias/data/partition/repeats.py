"""Rows that hold the same input, which must not be both trained and tested on."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fl_debias.data.dataset import Array, Column, Dataset

_CHANCE = 1e-5  # of a twin for a row, were its columns independent
_FEW = 0.02  # of the rows; so few copies move no figure


def unless_common(inputs: Sequence[Hashable | None]) -> list[Hashable | None]:
    """None for what so many rows hold that it is a placeholder, and no one sample."""
    counts, most = Counter(inputs), max(5, len(inputs) / 20)
    return [own if counts[own] <= most else None for own in inputs]


def unlikely_twins(dataset: Dataset, columns: Iterable[Array]) -> list[Hashable | None]:
    """Alike for a table's equal rows, if more than a few have too many cells for chance.

    That is no proof, so a split that the data has stands.
    """
    if dataset.splits is not None:
        return []
    kinds, chance = np.zeros(1, np.int64), np.ones(1)
    for column in columns:
        _, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
        chance = chance * counts[codes] / len(codes)
        distinct, kinds = np.unique(kinds * len(counts) + codes, return_inverse=True)
        if len(distinct) > (1 - _FEW) * len(kinds):
            return []
    is_odd = chance * len(kinds) < _CHANCE
    if is_odd.sum() - len(np.unique(kinds[is_odd])) < _FEW * len(kinds):
        return []
    return unless_common(kinds.tolist())


def with_repeats_together(dataset: Dataset, inputs: Sequence[Hashable | None]) -> Dataset:
    """Where the data's own split parts them, only the copies that are held out furthest stay."""
    if not inputs:
        return dataset
    seen: dict[Hashable, int] = {}
    rows, codes, notes = np.arange(len(dataset)), dataset.labels.codes.copy(), []
    is_compared = (own is not None and code >= 0 for own, code in zip(inputs, codes, strict=True))
    first = np.array(
        [seen.setdefault(inputs[r], r) if on else r for r, on in enumerate(is_compared)]
    )
    if not (repeats := int((first != rows).sum())):
        return dataset
    if dataset.splits is not None:
        furthest = np.zeros(len(rows), np.int64)
        np.maximum.at(furthest, first, dataset.splits)
        if (leaks := dataset.splits < furthest[first]).any():
            codes[leaks], first[leaks] = -1, len(rows) + rows[leaks]
            notes.append(
                f"Warning: {leaks.sum():,} rows, from row {leaks.argmax() + 1}, are left out, "
                "since the data's split holds out the same input."
            )
    notes.append(f"{repeats:,} rows repeat an earlier row's input. Copies stay in one split.")
    groups = rows if dataset.groups is None else np.unique(dataset.groups, return_inverse=True)[1]
    links = coo_array((np.ones(len(rows)), (groups, len(rows) + first)), (3 * len(rows),) * 2)
    return replace(
        dataset,
        labels=Column(dataset.labels.names, codes),
        groups=connected_components(links, directed=False)[1][groups],
        notes=dataset.notes + notes,
    )
