"""Hold out rows by their own content, so that adding or removing one moves no other."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Array, Column, Dataset, RawInputs, Split
from fl_debias.data.inputs.arrays import Numbers
from fl_debias.data.inputs.given import Given
from fl_debias.data.inputs.pixels import Pixels
from fl_debias.data.inputs.tabular import Tabular
from fl_debias.data.inputs.text import Texts
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.cells import category_key


def carve_by_content(
    dataset: Dataset, data: DataSettings, rows: Array, owners: Array, splits: Array, seed: int
) -> None:
    """What the data lacks is carved from its training rows, in place."""
    if dataset.groups is not None:
        raise UserError("data.group needs data.splitting=stratified.")
    shares = {Split.TEST: data.test, Split.VALIDATION: data.validation}
    shares = {split: share * (split not in splits[rows]) for split, share in shares.items()}
    if any(shares.values()):
        trains = splits[rows] == Split.TRAIN
        rows, owners = rows[trains], owners[trains]
        lots = _lots(dataset, rows, owners, seed)
        for (split, share), own in zip(shares.items(), lots.T, strict=True):
            splits[rows[(splits[rows] == Split.TRAIN) & (own < share)]] = split


def _lots(dataset: Dataset, rows: Array, owners: Array, seed: int) -> Array:
    """[rows, 2], evenly from 0 to 1. A client's identical rows are numbered, to spread them."""
    names = zip(*(_keys(c, rows) for c in (dataset.labels, *dataset.biases.values())), strict=True)
    copies, lots = Counter[tuple[int, bytes]](), bytearray()
    for owner, own, inputs in zip(owners, names, _contents(dataset.inputs, rows), strict=True):
        content = hashlib.sha256(json.dumps([seed, own]).encode() + inputs).digest()
        copies[owner, content] += 1
        lots += hashlib.sha256(content + b"%d" % copies[owner, content]).digest()[:8]
    return np.frombuffer(lots, "<u4").reshape(-1, 2) / 2**32


def _keys(column: Column, rows: Array) -> list[str]:
    """Neither codes nor spellings, which both depend on the other rows."""
    keys = [category_key(name) for name in column.names]
    return [keys[code] for code in column.codes[rows]]


def _contents(inputs: RawInputs, rows: Array) -> Iterator[bytes]:
    if isinstance(inputs, Tabular):
        cells = [values[rows].tolist() for _, values in sorted(inputs.numeric.items())]
        cells += [_keys(column, rows) for _, column in sorted(inputs.categorical.items())]
        return (json.dumps(row).encode() for row in zip(*cells, strict=True))
    if isinstance(inputs, Pixels):
        parts = np.array_split(rows, len(rows) // 256 + 1)
        return (image.tobytes() for part in parts for image in inputs.images[part])
    if isinstance(inputs, Numbers):
        return (inputs.values[row].tobytes() for row in rows)
    if isinstance(inputs, Texts):
        return (json.dumps(inputs.texts[row]).encode() for row in rows)
    assert isinstance(inputs, Given)
    return (_steady(inputs, row) for row in rows.tolist())


def _steady(inputs: Given, row: int) -> bytes:
    if (content := inputs[row].numpy().tobytes()) != inputs[row].numpy().tobytes():
        raise UserError(
            "The Dataset changes its items at random, so they cannot be split by their content, "
            "as privacy.epsilon needs. Move those changes to train.augment=module:function."
        )
    return content
