"""CelebA: one attribute is the label (Blond_Hair) and others are the bias (Male)."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.base.textfiles import read_text
from fl_debias.data.dataset import Array, Column, Dataset, Split
from fl_debias.data.images.decoded import eight_bit_files
from fl_debias.data.own.roles import read_splits
from fl_debias.data.partition.splits import group_codes
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.delimited import MAX_BYTES
from fl_debias.data.tables.table import Table

VALIDATION_SHARE = 0.2  # of the smallest training group, from each group


def celeba(settings: DataSettings, rng: np.random.Generator) -> Dataset:
    root = settings.folder_holding("list_attr_celeba.*", inside="celeba")
    attributes = _read_list(root, "list_attr_celeba")
    partition = _read_list(root, "list_eval_partition", header=["image", "split"])
    split_of = dict(zip(partition["image"], read_splits(partition, "split"), strict=True))
    for row, name in enumerate(attributes["image"]):
        if name not in split_of:
            raise attributes.error(row, f"{name} is not in {partition.path.name}.")

    folder = root / "img_align_celeba"
    folder = folder / folder.name if (folder / folder.name).is_dir() else folder  # Kaggle's copy
    paths = [folder / name for name in attributes["image"]]
    dataset = Dataset(
        eight_bit_files(paths, settings.image_size or 224, settings.cache),
        _attribute(attributes, settings.label or "Blond_Hair"),
        {name: _attribute(attributes, name) for name in settings.bias or ["Male"]},
        official := np.array([split_of[name] for name in attributes["image"]]),
    )
    return _with_balanced_splits(dataset, official, rng) if settings.balanced_splits else dataset


def _with_balanced_splits(dataset: Dataset, official: Array, rng: np.random.Generator) -> Dataset:
    """Validation rows come from the training split, and test rows from the validation split."""
    groups, splits = group_codes(dataset), np.full(len(dataset), Split.TRAIN)
    for source, share, target in (
        (Split.TRAIN, VALIDATION_SHARE, Split.VALIDATION),
        (Split.VALIDATION, 1, Split.TEST),
    ):
        members = [np.flatnonzero((groups == g) & (official == source)) for g in np.unique(groups)]
        if not (fewest := min(map(len, members))):
            where = source.name.lower()
            raise UserError(f"data.balanced_splits: a group has no rows in the {where} split.")
        size = max(1, int(share * fewest))
        splits[[rng.choice(rows, size, replace=False) for rows in members]] = target
    is_used = (official == Split.TRAIN) | (splits == Split.TEST)
    labels = Column(dataset.labels.names, np.where(is_used, dataset.labels.codes, -1))
    return replace(dataset, labels=labels, splits=splits)


def _attribute(table: Table, name: str) -> Column:
    header = table.header(name)
    for row, cell in enumerate(table[header]):
        if cell not in ("1", "-1", "0"):
            raise table.error(row, f"{header} is '{cell}', not 1 or -1.")
    return Column([f"not {header}", header], (np.array(table[header]) == "1").astype(np.int64))


def _read_list(root: Path, stem: str, header: list[str] | None = None) -> Table:
    """The official .txt or a .csv copy; they differ in separators and in their first lines."""
    path = next((p for p in (root / f"{stem}.txt", root / f"{stem}.csv") if p.is_file()), None)
    if path is None:
        raise UserError(f"Put {stem}.txt or {stem}.csv into {root}.")
    text = read_text(path, MAX_BYTES).translate(str.maketrans(',;"', "   "))
    records = [(n, line.split()) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    start = next((at for at, (_, cells) in enumerate(records) if "." in cells[0]), None)
    if start is None or (header is None and start == 0):
        raise UserError(f"{path} does not list attributes or splits by image file.")
    header = header or ["image", *records[start - 1][1][1 - len(records[start][1]) :]]
    for line, cells in records[start:]:
        if len(cells) != len(header):
            raise UserError(f"{path}, line {line}: {len(cells)} cells, not {len(header)}.")
    lines, rows = zip(*records[start:], strict=True)
    return Table.of(path, zip(header, zip(*rows, strict=True), strict=True), lines)
