"""Hold out rows by their own content, so that adding or removing one moves no other."""

import hashlib
import json
from collections import Counter

import numpy as np

from fl_debias.data.dataset import Array, Column, Dataset, Split
from fl_debias.data.inputs.arrays import Numbers
from fl_debias.data.inputs.frozen import Frozen
from fl_debias.data.inputs.joined import main_inputs
from fl_debias.data.inputs.pixels import Pictures
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.cells import category_key


def carve_by_content(
    dataset: Dataset, data: DataSettings, rows: Array, owners: Array, splits: Array, seed: int
) -> None:
    """What the data lacks is carved from its training rows, in place."""
    shares = {Split.TEST: data.test, Split.VALIDATION: data.validation}
    shares = {split: share * (split not in splits[rows]) for split, share in shares.items()}
    if any(shares.values()):
        trains = splits[rows] == Split.TRAIN
        rows, owners = rows[trains], owners[trains]
        lots = _lots(dataset, data, rows, owners, seed)
        for (split, share), own in zip(shares.items(), lots.T, strict=True):
            splits[rows[(splits[rows] == Split.TRAIN) & (own < share)]] = split


def _lots(dataset: Dataset, data: DataSettings, rows: Array, owners: Array, seed: int) -> Array:
    """[rows, 2], evenly from 0 to 1. A person's rows draw alike, and so do an image's copies.

    Other identical rows of a client are numbered, to spread them.
    """
    targets, main = dataset.targets, main_inputs(dataset.inputs)
    labels = targets.values[rows].tolist() if targets else _keys(dataset.labels, rows)
    names = zip(labels, *(_keys(column, rows) for column in dataset.biases.values()), strict=True)
    raw = main.inputs if isinstance(main, Frozen) else main
    is_image = isinstance(raw, Pictures) or (isinstance(raw, Numbers) and raw.values.ndim > 2)
    is_kept = is_image and dataset.table is not None and data.parsing.groups_repeats
    copies, lots = Counter[tuple[int, bytes]](), bytearray()
    for row, owner, own in zip(rows.tolist(), owners, names, strict=True):
        if person := dataset.group_keys and dataset.group_keys[row]:
            lot = json.dumps([seed, person]).encode()
        elif is_kept:
            lot = b"%d " % seed + main.content(row)
        else:
            lot = json.dumps([seed, own]).encode() + dataset.inputs.content(row)
            copies[owner, (lot := hashlib.sha256(lot).digest())] += 1
            lot += b"%d" % copies[owner, lot]
        lots += hashlib.sha256(lot).digest()[:8]
    return np.frombuffer(lots, "<u4").reshape(-1, 2) / 2**32


def _keys(column: Column, rows: Array) -> list[str]:
    """Neither codes nor spellings, which both depend on the other rows."""
    keys = [category_key(name) for name in column.names]
    return [keys[code] for code in column.codes[rows]]
