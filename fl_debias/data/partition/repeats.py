"""Rows that hold the same image or text, which must not be both trained and tested on."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fl_debias.data.dataset import Column, Dataset


def unless_common(inputs: Sequence[Hashable | None]) -> list[Hashable | None]:
    """None for what so many rows hold that it is a placeholder, and no one sample."""
    counts, most = Counter(inputs), max(5, len(inputs) / 20)
    return [own if counts[own] <= most else None for own in inputs]


def with_repeats_together(dataset: Dataset, inputs: Sequence[Hashable | None]) -> Dataset:
    """Where the data's own split parts them, only the copies that are held out furthest stay."""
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
