"""Images of any depth, folders with litter in them, and texts in any script."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from fl_debias.base.errors import UserError
from fl_debias.data.inputs.text import Texts, words
from tests.fl_debias.data.test_own_data import dataset, look, says

RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def save(path, pixels=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((RAMP * 255).astype(np.uint8) if pixels is None else pixels).save(path)


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [("u2", 0, 4095), ("u2", 0, 65535), ("f4", 0, 1), ("f4", -1, 1), ("i4", -1024, 4095)],
)
def test_deep_images_keep_their_contrast_and_their_differences(dtype, black, white):
    for n in range(40):
        save(f"scans/{n % 2}/{n}.tif", (black + RAMP / (1 + n % 2) * (white - black)).astype(dtype))
    found = look("scans", "clients=2")
    assert found.config.data.pixel_range == [black, white]
    pixels = dataset(found).inputs.encoder(found.schema.encoding)(torch.tensor([0, 39]))[:, 0]
    np.testing.assert_allclose(pixels, [2 * RAMP - 1, RAMP - 1], atol=6e-4)
    with pytest.raises(UserError, match="outside the range"):
        look("scans", "clients=2", f"data.pixel_range={black},{white * 0.75}")


def test_litter_is_passed_over_and_other_files_are_pointed_out():
    for n in range(40):
        save(f"pets/train/{'ab'[n % 2]}/{n}.png")
    for name in (".ipynb_checkpoints/0-checkpoint.png", "@eaDir/0.png/thumb.png", "._0.png"):
        save(f"pets/train/a/{name}")
    save("pets/train/@eaDir/a.png")
    assert look("pets", "clients=2").notes == []
    save("pets/test/unlabelled.png"), Path("pets/train/b/phone.heic").touch()
    found = look("pets", "clients=2")
    assert (found.schema.labels, len(dataset(found))) == (["a", "b"], 40)
    assert says(found, "2 files are left out")
    assert says(found, "test/unlabelled.png, train/b/phone.heic")


def test_a_list_finds_names_that_a_mac_has_decomposed():
    names = [f"Jose\u0301/{n}.png" for n in range(40)]
    for name in names:
        save(name)
    pd.DataFrame({"image": names, "label": ["a", "b"] * 20}).to_csv("list.csv", index=False)
    assert dataset(look("list.csv", "clients=2")).inputs.files[0] == [Path(names[0]).resolve()]


@pytest.mark.parametrize(
    ("name", "folder"),
    [("waterbirds", "waterbird_complete95_forest2water2"), ("celeba", "img_align_celeba")],
)
def test_subpopbench_lists(name, folder):
    rows = np.arange(60)
    table = pd.DataFrame({"id": rows, "filename": [f"{row}.jpg" for row in rows]})
    table = table.assign(split=rows % 5 // 2, y=rows % 2, a=(rows % 7 < 3) * 1)
    for file in table.filename:
        save(f"{name}/{folder}/{file}")
    table.to_csv(path := f"{name}/metadata_{name}.csv", index=False)
    for source in (path, name):
        found = look(source, "clients=2")
        assert (len(dataset(found)), found.schema.biases) == (60, {"a": ["0", "1"]})
    table.assign(filename=rows).to_csv(path, index=False)
    with pytest.raises(UserError, match="holds no inputs"):
        look(path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("दिल दाल", {"दिल", "दाल"}),
        ("கடல், كَتَبَ", {"கடல்", "كَتَبَ"}),
        ("很好吃 ok", {"很", "好", "吃", "很好", "好吃", "ok"}),
        ("Great😀👎 ❤️", {"great", "😀", "👎", "❤"}),
    ],
)
def test_words_in_any_script(text, expected):
    assert words(text, True) == expected


def test_an_old_vocabulary_is_matched_by_the_splitting_that_made_it():
    old = {"kind": "text", "shape": [2], "vocabulary": ["द", "दिल"]}
    for unicode_words, bag in ((False, [1, 0]), (True, [0, 1])):
        assert Texts(["दिल"], None, unicode_words).encoder(old)(torch.tensor([0])).tolist() == [bag]
