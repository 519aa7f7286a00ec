"""One person's rows, and copies of a row, stay in one split without being asked."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fl_debias.preflight import survey
from tests.fl_debias.data.test_datasets import config
from tests.fl_debias.data.test_forms import IMAGES, ROWS, TWO, X, saved
from tests.fl_debias.data.test_own_data import dataset, look, says, splits_of


def is_whole(found, keys):
    splits = splits_of(found)
    pairs = {(keys[row], split) for row, split in splits.items()}
    return len(pairs) == len(set(keys)) and len(set(splits.values())) == 3


@pytest.mark.parametrize("layout", ["set/{}/patient{:03}/study{}.png", "set/{}/sub-{:03}_{}.png"])
@pytest.mark.parametrize("listed", [False, True])
def test_a_person_in_the_path(layout, listed):
    paths = [layout.format(row // 40, row // 4, row % 4) for row in ROWS]
    for old, new in zip(saved(), map(Path, paths), strict=True):
        new.parent.mkdir(parents=True, exist_ok=True)
        Path(old).rename(new)
    pd.DataFrame({"image": paths, "label": ROWS // 40}).to_csv("list.csv", index=False)
    source = "list.csv" if listed else "set"
    assert is_whole(look(source, *TWO), ROWS // 4)
    assert not is_whole(look(source, *TWO, "data.group=none"), ROWS // 4)


def test_a_folder_above_all_images_names_nobody():
    saved("patient7/a", IMAGES[:40]), saved("patient7/b", IMAGES[40:])
    assert dataset(look("patient7", *TWO)).groups is None


@pytest.mark.parametrize("form", ["table", "arrays"])
def test_copies_of_a_row_of_measurements(form):
    x, y = np.tile(np.c_[X, X[::-1]][:40], (2, 1)), ROWS % 2
    data = (x, y) if form == "arrays" else pd.DataFrame(x).assign(row=ROWS, label=y)
    found = survey(config("clients=2", data=data))
    assert is_whole(found, ROWS % 40)
    assert says(found, "40 rows repeat")


def test_rows_that_are_alike_by_chance_are_no_copies():
    answers = pd.DataFrame(np.random.default_rng(0).integers(0, 3, (400, 5)))
    assert answers.duplicated().mean() > 0.4
    assert dataset(survey(config(data=answers.assign(label=np.arange(400) % 2)))).groups is None


def test_a_tables_own_split_stands_over_equal_rows():
    table = pd.DataFrame(np.tile(np.c_[X, X[::-1]][:40], (2, 1))).assign(label=ROWS % 2)
    table["split"] = np.where(ROWS < 60, "train", "test")
    assert len(splits_of(survey(config("clients=2", data=table)))) == 80
