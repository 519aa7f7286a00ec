"""`predict` takes rows in any form, and says when they are unlike the training data."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from fl_debias import Predictor
from fl_debias.base.errors import UserError
from fl_debias.inference.predictor import InputWarning
from tests.support.runs import run

BRIEF = "rounds=1", "analysis=false", "clients=2"
ROWS = np.arange(120)
TABLE = pd.DataFrame({"weight": 60 + ROWS * 7 % 41 + 0.125, "age": 20 + ROWS * 11 % 53})
WARDS = TABLE.assign(ward=np.array(["ear", "eye"])[ROWS % 2])


def trained(folder, table, *settings):
    table.assign(label=ROWS // 7 % 2).to_csv(folder / "t.csv", index=False, sep=";", decimal=",")
    path = f"data.path={folder / 't.csv'}"
    return Predictor(run(folder / "run", path, *BRIEF, *settings, preset=None).path)


@pytest.fixture(scope="module")
def wards(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("wards"), WARDS, "data.decimal=comma")


def test_every_form_of_the_same_rows_gives_the_same(tmp_path):
    predictor = trained(tmp_path, TABLE, "data.decimal=comma")
    expected = predictor.predict(tmp_path / "t.csv")
    TABLE.to_excel("t.xlsx", index=False)
    array = TABLE.to_numpy()
    forms = (
        TABLE.iloc[:, ::-1],
        TABLE.to_dict("records"),
        array,
        array.tolist(),
        torch.tensor(array),
    )
    for source in (*forms, "t.xlsx"):
        found = predictor.predict(source)
        assert np.array_equal(found.probabilities, expected.probabilities)
        assert not found.notes
    with pytest.raises(UserError, match="these 2 columns: weight, age"):
        predictor.predict(np.zeros((4, 3)))


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({"age": None}, "'age' is empty"),
        ({"ward": ""}, "'ward' is empty"),
        ({"ward": "ENT"}, "'ward' has unseen or rare values in 120 of 120 rows, such as 'ent'"),
        ({"age": TABLE.age * 365}, "'age' seems to be on another scale"),
        ({"age": TABLE.age / 100}, "'age' seems to be on another scale"),
        ({"weight": TABLE.weight * 2.2}, "'weight' seems to be on another scale"),
        ({"age": TABLE.age.where(ROWS != 5, 4000)}, "'age' has 1 values far outside"),
    ],
)
def test_a_column_unlike_the_training_datas_is_named(wards, change, note):
    with pytest.warns(InputWarning, match=note):
        assert note in wards.predict(WARDS.assign(**change)).notes[0]


@pytest.mark.filterwarnings("ignore::fl_debias.inference.predictor.InputWarning")
def test_a_blank_row_is_named(wards):
    table = WARDS.drop(index=3).reindex(ROWS)
    found = wards.predict(table)
    assert (len(found.rows), found.notes[-1][:30]) == (120, "1 rows, from row 4, are blank ")
    table.to_csv("new.csv", index=False, sep=";", decimal=",")
    assert wards.predict("new.csv").notes == [
        "1 blank rows, from line 5, get no prediction and no row number."
    ]


def test_texts_as_strings_and_one_of_unseen_words(tmp_path):
    texts = pd.DataFrame({"text": [f"it was day {n}" for n in ROWS]})
    predictor = trained(tmp_path, texts, "model.pretrained=false")
    with pytest.warns(InputWarning, match="from row 2, are blank or hold only unseen words"):
        assert len(predictor.predict(["it was", "c'était"]).labels) == 2


def test_images_as_arrays_equal_their_files(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 10, 10, 3), np.uint8)
    for n, image in enumerate(pixels):
        (folder := tmp_path / "set" / "ab"[n // 20]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{n:02}.png")
    settings = "data.path=set", "data.image_size=8", "model.width=0.1", *BRIEF
    predictor = Predictor(run(tmp_path / "run", *settings, preset=None).path)
    expected = predictor.predict("set").probabilities
    for source in (pixels, torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255):
        assert np.array_equal(predictor.predict(source).probabilities, expected)
    with pytest.raises(UserError, match="from 0 to 255"):
        predictor.predict(pixels - 0.5)
