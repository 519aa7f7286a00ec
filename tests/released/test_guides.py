"""A program that follows the second release's guides. The other tests hold what it leaves out."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image

import fl_debias
from tests.released.test_release import HERE, command

OWN_CODE = """
from torch import nn
from torchvision import datasets, transforms

def load(path):
    transform = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
    return {site.name: datasets.ImageFolder(site, transform) for site in path.iterdir()}

def jitter(batch):
    return batch + 0.05 * batch.new_empty(batch.shape).normal_()

def small_net(input_shape, classes):
    layers = nn.Conv2d(input_shape[0], 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(4, classes))
"""


def test_a_thresholded_table(capsys):
    visits = pd.read_csv(HERE / "126546d/visits.csv")
    roles = {"data.label": "outcome", "data.bias": "sex", "data.client": "hospital"}
    brief = {"rounds": 2, "bise.enabled": False, "analysis": False, "thresholds": True}
    run = fl_debias.run(data=visits, settings=roles | brief, out="run", progress=False)
    old = "accuracy balanced_accuracy worst_group_accuracy personalized_accuracy client_spread gaps"
    old += (
        " validation_accuracy intervals auc sensitivity calibration_error by_bias parameters macs"
    )
    assert set(old.split()) <= run.summary["stages"]["global"].keys()
    assert {"chosen", "choice", "seconds_per_round", "bytes_sent"} <= run.summary.keys()

    found = run.predict(visits, "thresholded")
    array = visits[["weight", "visits", "ward"]].to_numpy()
    assert run.predict(array, "thresholded", biases=visits.sex).labels == found.labels
    schema = json.loads(Path("run/models/thresholded.json").read_text())["schema"]
    inputs, biases = torch.zeros(2, *schema["encoding"]["shape"]), torch.tensor([[0], [1]])
    assert run.model("thresholded")(inputs, biases).shape == (2, 2)

    columns = {name: visits[name].to_numpy(float) for name in ("weight", "visits")}
    columns |= {"ward": visits.ward.fillna("").to_numpy(object)}
    columns["biases"] = visits.sex.map(schema["biases"]["sex"].index).to_numpy()[:, None]
    session = onnxruntime.InferenceSession(run.export("model.onnx", "thresholded"))
    assert session.run(["prediction"], columns)[0].tolist() == found.labels
    audit = fl_debias.evaluate(run, data=visits, stage="thresholded", progress=False)
    right = (visits.outcome == found.labels).mean()
    assert audit.summary["stages"]["given"]["accuracy"] == pytest.approx(right)

    visits.to_csv("new.csv", index=False)
    command("predict", "run", "new.csv", "--client", "north", "--stage", "global")
    assert capsys.readouterr().out.startswith("row,prediction,p_no,p_yes\n1,")


def test_datasets_and_a_model_from_a_module(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("guided.py").write_text(OWN_CODE)
    for n, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (80, 8, 8, 3), np.uint8)):
        (folder := Path("sites", "ab"[n // 40], "xy"[n % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{n}.png")
    named = "data.name=guided:load", "train.augment=guided:jitter", "model.name=guided:small_net"
    command("run", *named, "data.path=sites", "rounds=1", "engine=inline", "--out", "run")
    command("export", "run", "--trust", "guided:small_net")  # the one word that is new
    inputs, shared = torch.rand(3, 3, 8, 8), fl_debias.load_model("run", model="guided:small_net")
    exported = torch.export.load("run/exports/global.pt2").module()
    torch.testing.assert_close(exported(inputs), shared(inputs))
