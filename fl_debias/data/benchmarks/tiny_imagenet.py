"""Tiny-ImageNet. Its test images have no labels, so its validation images serve as the test."""

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.base.textfiles import read_text
from fl_debias.data.dataset import Column, Dataset, Split
from fl_debias.data.images.decoded import eight_bit_files
from fl_debias.data.images.folders import class_folders, images_in, subfolders
from fl_debias.data.settings import DataSettings

SIZE = 64


def tiny_imagenet(settings: DataSettings, rng: np.random.Generator) -> Dataset:
    root = settings.folder_holding("train", inside="tiny-imagenet-200")
    annotations = root / "val" / "val_annotations.txt"
    if not (annotations.exists() and (root / "val" / "images").is_dir()):
        dataset = class_folders(root, SIZE, settings)
        assert dataset.splits is not None
        if Split.TEST not in dataset.splits:
            dataset.splits[dataset.splits == Split.VALIDATION] = Split.TEST
        return dataset

    rows = [(p, f.name, Split.TRAIN) for f in subfolders(root / "train") for p in images_in(f)]
    classes = {label for _, label, _ in rows}
    for number, line in enumerate(read_text(annotations, 1 << 26).split("\n"), 1):
        if cells := line.split():
            if len(cells) < 2 or cells[1] not in classes:
                raise UserError(f"{annotations}, line {number}: it names no class of train/.")
            rows.append((root / "val" / "images" / cells[0], cells[1], Split.TEST))
    paths, labels, splits = zip(*rows, strict=True)
    return Dataset(
        eight_bit_files(paths, SIZE, settings.cache), Column.of(labels), {}, np.array(splits)
    )
