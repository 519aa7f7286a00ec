"""CelebA: one attribute is the label (Blond_Hair) and others are the bias (Male)."""

from pathlib import Path

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.base.textfiles import read_text
from fl_debias.data.dataset import Column, Dataset
from fl_debias.data.inputs.images import image_files
from fl_debias.data.partition.file import read_splits
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.delimited import MAX_BYTES
from fl_debias.data.tables.table import Table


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
    return Dataset(
        image_files(paths, settings.image_size or 224, settings.cache),
        _attribute(attributes, settings.label or "Blond_Hair"),
        {name: _attribute(attributes, name) for name in settings.bias or ["Male"]},
        np.array([split_of[name] for name in attributes["image"]]),
    )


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
