"""Whole runs on a tiny pretrained model: frozen, unfrozen and cut."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

import fl_debias
from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.data.backbones.backbone import Backbone
from tests.support.backbones import tiny_text, tiny_timm, tiny_vision
from tests.support.runs import same

SEARCH = {"bise.mac_sparsity": 0.3, "bise.batch_size": 16}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Red and blue images, and texts of a and z, at three sites; with a model for each."""
    home, rng = tmp_path_factory.mktemp("backbone"), np.random.default_rng(0)
    lines = ["image,text,label,site,ward"]
    for row in range(90):
        label = row % 2
        pixels = rng.integers(0, 120, (70, 80, 3), np.uint8)
        pixels[..., 2 * label] += 120
        Image.fromarray(pixels).save(home / f"{row}.png")
        text = " ".join(rng.choice(list(("aaab", "zzzy")[label]), 5 + row % 40))
        lines.append(f"{row}.png,{text} {row},{label},s{row % 3},{label ^ (row % 5 == 0)}")
    (home / "list.csv").write_text("\n".join(lines))
    tiny_vision(home / "image")
    tiny_text(home / "text")
    return home


def run(home, out, form="image", **more):
    settings = {f"data.{form}": form, "data.client": "site", "data.cache": home / "cache"}
    settings |= {"model.pretrained": str(home / form), "engine": "inline", "analysis": False}
    if form == "text":
        settings["data.ignore"] = "image,ward"
    return fl_debias.run(data=home / "list.csv", settings=settings | more, out=out, progress=False)


def stored(result, stage="global"):
    return storage.read_tensors(result.path / "models" / f"{stage}.safetensors")[0]


def backbone_of(result, stage):
    schema = storage.read_json(result.path / "models" / f"{stage}.json")["schema"]
    return Backbone.of(schema["encoding"])


def accuracy(result, home, stage=None):
    labels = np.array(result.predict(home / "list.csv", stage).labels, int)
    return (labels == np.arange(90) % 2).mean()


@pytest.mark.parametrize("form", ["image", "text"])
def test_a_head_learns_from_features_that_a_second_run_reuses(home, tmp_path, form, monkeypatch):
    result = run(home, tmp_path / "first", form)
    assert accuracy(result, home) > 0.95
    assert not any("network" in name for name in stored(result))
    head = sum(weight.numel() for weight in stored(result).values())
    assert result.summary["stages"]["global"]["parameters"] > head + 5000

    monkeypatch.delattr(Backbone, "loaded")
    again = run(home, tmp_path / "second", form, seed=1, **{"privacy.secure": True})
    assert again.summary["stages"]["global"]["accuracy"] > 0.9


@pytest.mark.parametrize("form", ["image", "text"])
def test_only_the_unfrozen_blocks_change_and_travel(home, tmp_path, form):
    result = run(home, tmp_path / "run", form, rounds=1, **{"model.unfreeze": 1})
    start = "extractor.0.network."
    tuned = {k.removeprefix(start): v for k, v in stored(result).items() if k.startswith(start)}
    assert all("layer.1." in name or name.startswith("body.layernorm") for name in tuned)
    original = backbone_of(result, "global").network().state_dict()
    moves = [float((weight - original[name]).abs().max()) for name, weight in tuned.items()]
    assert 0 < max(moves) < 0.01
    assert accuracy(result, home) > 0.95


def test_pruning_a_finished_run_cuts_its_backbone_and_fits_the_head_again(home, tmp_path):
    result = run(home, tmp_path / "run", **{"data.bias": "ward", "bise.steps": 2})
    result.prune(SEARCH | {"bise.baselines": "magnitude"}, progress=False)
    stages = result.summary["stages"]
    assert 0.5 < stages["pruned"]["macs"] / stages["global"]["macs"] < 0.72
    assert result.summary["baselines"]["magnitude"]["macs"] == stages["pruned"]["macs"]
    assert accuracy(result, home, "pruned") > 0.95
    result.export(out=tmp_path / "cut.pt2", stage="pruned")
    again = fl_debias.evaluate(
        tmp_path / "cut.pt2",
        data=home / "list.csv",
        out=tmp_path / "again",
        settings={"data.cache": tmp_path},
        progress=False,
    )
    given = again.summary["stages"]["given"]
    assert (given["accuracy"], given["macs"]) == (
        accuracy(result, home, "pruned"),
        stages["pruned"]["macs"],
    )

    model, pixels = result.model("pruned"), torch.rand(3, 3, 32, 32)
    assert sum(weight.numel() for weight in model.parameters()) == stages["pruned"]["parameters"]
    assert model(pixels).shape == (3, 2)


@pytest.mark.parametrize("tiny", [tiny_vision, tiny_timm])
def test_a_cut_backbone_is_mended_alike_under_secure_sums(home, tmp_path, tiny, monkeypatch):
    settings = SEARCH | {
        "data.bias": "ward",
        "bise.multiple": 1,
        "data.image_size": 32,
        "rounds": 4,
    }
    settings["model.pretrained"] = tiny(tmp_path / "model")
    plain = backbone_of(run(home, tmp_path / "plain", **settings), "pruned")
    monkeypatch.setattr("strategies.phases.backbone._MOST_MOMENTS", 1000)
    secure = run(home, tmp_path / "secure", **settings, **{"privacy.secure": True})
    assert backbone_of(secure, "pruned") == plain

    pixels = torch.stack(
        [to_tensor(Image.open(home / f"{n}.png").resize((32, 32))) for n in range(9)]
    )
    bare, whole = replace(plain, mends=plain.without({}, {}).mends), replace(plain, plan={})
    mended, unmended = ((own.network()(pixels) - whole.network()(pixels)) for own in (plain, bare))
    assert mended.norm() < 0.5 * unmended.norm()


def test_a_text_model_is_cut_too_and_with_no_bias_named(home, tmp_path):
    result = run(home, tmp_path / "run", "text", **SEARCH)
    stages = result.summary["stages"]
    assert stages["pruned"]["macs"] < 0.72 * stages["global"]["macs"]
    assert accuracy(result, home, "pruned") > 0.9


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_run_refuses_other_weights_than_it_began_with(home, tmp_path, is_loaded):
    run(home, tmp_path / "earlier")  # so that the next run finds its features, and loads nothing
    result = run(home, tmp_path / "run", **{"model.pretrained": tiny_vision(tmp_path / "model")})
    if is_loaded:
        result.predict([Image.new("RGB", (64, 64))])
    tiny_vision(tmp_path / "model", seed=1)
    with pytest.raises(UserError, match="not those that this run began with"):
        result.predict([Image.new("RGB", (64, 64))])


def test_flowers_workers_compute_the_same_features(home, tmp_path):
    inline = stored(run(home, tmp_path / "inline", **{"data.cache": tmp_path / "one"}))
    flower = run(home, tmp_path / "flower", engine="flower", **{"data.cache": tmp_path / "other"})
    assert same(stored(flower), inline)
