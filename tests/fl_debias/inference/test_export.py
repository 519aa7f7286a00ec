"""An export stands alone: the manual's example gives `predict`'s answers, without this package."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image

import fl_debias
from fl_debias.data.inputs.tabular import Column, Tabular
from fl_debias.data.settings import DataSettings
from fl_debias.inference.fronts import front_of
from tests.support.backbones import tiny_text, tiny_vision

EXAMPLE = Path(__file__).parents[3] / "docs/examples/predict_with_onnx.py"
ALONE = "import runpy, sys; sys.modules.update(fl_debias=None, torch=None); del sys.argv[0]; "
BRIEF = {"rounds": 2, "clients": 2, "analysis": False, "engine": "inline", "suspects": False}
pytestmark = pytest.mark.filterwarnings("ignore::fl_debias.inference.predictor.InputWarning")


def patients(rows=900, seed=0):
    rng = np.random.default_rng(seed)
    age, ward = rng.uniform(20, 90, rows).round(1), rng.choice(["Ear", "A&E (2)", "Süd", ""], rows)
    risk = (age - 75) / 10 + (ward == "Süd") + rng.logistic(size=rows)
    view = np.where(rng.random(rows) < 0.1, np.nan, rng.normal(size=rows).round(2))
    return pd.DataFrame(
        {"Age": age, "view": view, "Ward": ward, "smokes": rng.choice(["Yes", "No"], rows)}
    ).assign(ill=(risk > 0).astype(int), old=(age > 60).astype(int), days=(40 + risk).round(2))


def trained(rows, **settings):
    return fl_debias.run(data=rows, settings=BRIEF | settings, out="run", progress=False)


def require_same(run, source, *paths, **which):
    command = [sys.executable, "-c", ALONE + "runpy.run_path(sys.argv[0], run_name='__main__')"]
    file = run.export("model.onnx", **which)
    lines = subprocess.check_output([*command, EXAMPLE, file, *(paths or [source])], text=True)
    found, expected = (
        pd.DataFrame(map(json.loads, lines.splitlines())),
        run.predict(source, **which),
    )
    if not expected.classes:
        assert found.prediction.tolist() == pytest.approx(expected.labels, abs=1e-4)
        return
    assert found.prediction.tolist() == expected.labels
    np.testing.assert_allclose(found.probabilities.tolist(), expected.probabilities, atol=2e-4)


@pytest.mark.parametrize(
    ("label", "ignored", "client"),
    [("ill", "old,days", "1"), ("ill,old", "days", None), ("days", "ill,old", None)],
)
def test_a_table_goes_in_by_name_and_as_people_write_it(label, ignored, client):
    run = trained(patients(), data={"label": label, "ignore": ignored})
    new = patients(60, 1).iloc[:, ::-1].replace({"Ear": " EAR ", "Yes": "yes", "": "NA"})
    new.loc[0, ["Ward", "Age"]] = "unheard of", 500
    new.to_csv("new.csv", index=False)
    require_same(run, "new.csv", client=client)
    assert str(Path.cwd()).encode() not in Path("model.onnx").read_bytes()
    inputs = onnxruntime.InferenceSession("model.onnx").get_inputs()
    assert {own.name for own in inputs} == {"Age", "view", "Ward", "smokes"}


def test_a_program_takes_columns_by_name_and_follows_the_rule():
    run = trained(
        patients()[["Age", "view", "ill"]], data={"label": "ill"}, decision={"sensitivity": 0.95}
    )
    extra = {"fl_debias.json": ""}
    program = torch.export.load(run.export("model.pt2"), extra_files=extra).module()
    new = patients(200, 1)
    outputs = program({name: torch.tensor(new[name].to_numpy()) for name in ("view", "Age")})
    classes = json.loads(extra["fl_debias.json"])["classes"]
    assert [classes[at] for at in outputs["prediction"]] == run.predict(new).labels
    assert (outputs["prediction"] != outputs["logits"].argmax(1)).any()


def test_hashed_categories_are_coded_as_the_example_does(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    from predict_with_onnx import hashed

    encoding = {"shape": [64], "numeric": {}, "categorical": {"ward": []}, "hashed": True}
    wards = ["ear", "süd", "(missing)"]
    expected = Tabular({}, {"ward": Column.of(wards)}).encoder(encoding)(torch.arange(3))
    codes = np.concatenate([hashed(cell, "ward") for cell in ("Ear", " Süd", "")])
    assert torch.equal(front_of(encoding, DataSettings())({"ward": torch.tensor(codes)}), expected)


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_images_go_in_as_files(is_pretrained):
    rng = np.random.default_rng(0)
    for n in range(48):
        (folder := Path("set", ("dark", "light")[n % 2])).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 150, (40, 20 + n % 5 * 6, 3)) + 100 * (n % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{n:02}.png")
    model = {"pretrained": tiny_vision("tiny")} if is_pretrained else {"width": 0.1}
    require_same(trained("set", model=model), "set", *sorted(Path("set").glob("*/*")))


def test_long_texts_go_through_the_frozen_backbone():
    words = np.random.default_rng(0).choice(["calm", "fine", "pain", "fever"], (60, 14))
    texts = [" ".join(own[: 2 + n % 12]) for n, own in enumerate(words)]
    pd.DataFrame({"Note": texts, "ill": np.arange(60) % 2}).to_csv("notes.csv", index=False)
    data, model = {"label": "ill", "text": "note"}, {"pretrained": tiny_text("tiny")}
    require_same(trained("notes.csv", data=data, model=model), "notes.csv")


def test_arrays_go_in_unscaled():
    x = np.random.default_rng(0).normal(50, 9, (120, 3))
    np.savez("a.npz", x=x, y=(x[:, 0] > 50).astype(int))
    run = trained("a.npz")
    (found,) = onnxruntime.InferenceSession(run.export("m.onnx")).run(["probabilities"], {"x": x})
    np.testing.assert_allclose(found, run.predict(x).probabilities, atol=1e-5)
