"""Frozen backbones against their libraries' own results, and the cache of their features."""

import json
import shutil

import numpy as np
import pytest
import torch

from fl_debias.base.errors import UserError
from fl_debias.data.backbones import files
from fl_debias.data.backbones.backbone import CPU, Backbone
from fl_debias.data.inputs.frozen import Frozen, frozen_encoding
from fl_debias.data.settings import DataSettings
from tests.support.backbones import tiny_text, tiny_timm, tiny_vision


class Scans:
    def __init__(self, scans):
        self.scans, self.decoded = scans, 0

    def content(self, row):
        return self.scans[row].tobytes()

    def slices(self, row, side):
        self.decoded += 1
        return self.scans[row]


class Notes:
    def __init__(self, *texts):
        self.texts = texts

    def content(self, row):
        return self.texts[row].encode()


def scans(rows, side=32, slices=1):
    return np.random.default_rng(0).random((rows, slices, side, side, 3), np.float32)


def encoded(inputs, model, cache, rows, **settings):
    data = DataSettings(backbone=model, cache=cache, **settings)
    frozen = Frozen(inputs, data)
    encoding = frozen_encoding({"a": frozen.describe(None)}, data)
    return frozen.encoder(encoding)(torch.arange(rows))


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    return tiny_vision(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return tiny_text(tmp_path_factory.mktemp("text"))


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
def test_a_timm_model_gets_its_own_size_and_scaling(architecture, tmp_path):
    import timm

    folder, pixels = tiny_timm(tmp_path / "model", architecture), scans(3, 160)
    model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
    scaled = (pixels[:, 0] - np.float32([0.1, 0.2, 0.3])) / np.float32([0.5, 0.6, 0.7])
    expected = model(torch.from_numpy(scaled).permute(0, 3, 1, 2))
    torch.testing.assert_close(encoded(Scans(pixels), folder, tmp_path, 3), expected)
    smaller = encoded(Scans(pixels), folder, tmp_path, 3, image_size=64)
    assert smaller.shape == expected.shape
    assert not torch.allclose(smaller, expected)


def test_a_classifier_of_transformers_is_read_with_its_processor_and_no_random_layer(tmp_path):
    import transformers

    config = transformers.ViTConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=32, patch_size=8
    )
    model = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size=32, image_mean=[0.2] * 3, image_std=[0.4] * 3)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    pixels = (scans(2) * 255).astype(np.uint8)
    tokens = model.vit(**processor(list(pixels[:, 0]), return_tensors="pt")).last_hidden_state
    actual = encoded(Scans(pixels / np.float32(255)), str(tmp_path / "model"), tmp_path, 2)
    torch.testing.assert_close(actual, torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))


def test_a_volume_is_the_mean_of_its_slices(vision, tmp_path):
    volume = scans(1, slices=40)
    each = encoded(Scans(volume[0][:, None]), vision, tmp_path, 40)
    torch.testing.assert_close(encoded(Scans(volume), vision, tmp_path, 1)[0], each.mean(0))


def test_every_token_of_a_long_text_counts_once(text, tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(text)
    model = transformers.AutoModel.from_pretrained(text).eval()
    pieces = "a b c d e f", "g h i j k l", "m n"
    outputs = [
        model(**tokenizer(p, return_tensors="pt"), output_hidden_states=True) for p in pieces
    ]
    tokens = [torch.cat([o.hidden_states[-1][0], o.hidden_states[0][0]], 1) for o in outputs]
    notes = Notes(" ".join(pieces), pieces[2], "")
    actual = encoded(notes, text, tmp_path, 3, max_tokens=8)
    torch.testing.assert_close(actual[0], torch.cat(tokens).mean(0))
    torch.testing.assert_close(actual[1], tokens[2].mean(0))
    assert actual.isfinite().all()

    backbone = Backbone.named(DataSettings(backbone=text, cache=tmp_path, max_tokens=8), True)
    opened = backbone.stacked([backbone.pieces_of(own) for own in notes.texts])
    torch.testing.assert_close(backbone.network()(opened), actual)


def test_features_are_computed_once_for_each_input_and_weights(vision, tmp_path):
    pixels, cache = scans(40), tmp_path / "cache"
    data = DataSettings(backbone=vision, cache=cache)
    Frozen(killed := Scans(pixels), data).compute(Backbone.named(data, False), [*range(9)], CPU)
    features = encoded(rest := Scans(pixels), vision, cache, 40)
    assert (killed.decoded, rest.decoded) == (9, 31)

    moved = str(shutil.copytree(vision, tmp_path / "moved"))
    assert torch.equal(encoded(again := Scans(pixels[::-1]), moved, cache, 40), features.flip(0))
    assert again.decoded == 0
    assert all(path.stat().st_mode & 0o077 == 0 for path in cache.iterdir())

    tiny_vision(moved, seed=1)
    assert not torch.allclose(encoded(Scans(pixels), moved, cache, 40), features)


def test_other_weights_under_the_same_name_are_refused(tmp_path):
    data = DataSettings(backbone=tiny_vision(tmp_path / "model"), cache=tmp_path)
    north = Frozen(Scans(scans(1)), data).describe(None)
    tiny_vision(tmp_path / "model", seed=1)
    south = Frozen(Scans(scans(1)), data).describe(None)
    with pytest.raises(UserError, match="'south' and 'north' hold different files"):
        frozen_encoding({"north": north, "south": south}, data)
    with pytest.raises(UserError, match="not those that this run began with"):
        Backbone.of(north).network()


def test_a_folders_code_and_pickles_are_not_run(vision, tmp_path):
    folder = shutil.copytree(vision, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(UserError, match="cannot read images"):
        encoded(Scans(scans(1)), str(folder), tmp_path, 1)
    assert not (tmp_path / "ran").exists()

    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickles, which are never read"):
        files.locate(str(folder), "images")


def test_a_model_for_the_other_kind_of_input_is_refused(vision, text, tmp_path):
    with pytest.raises(UserError, match="cannot read images"):
        encoded(Scans(scans(1)), text, tmp_path, 1)
    with pytest.raises(UserError, match="cannot read texts"):
        encoded(Notes("a"), vision, tmp_path, 1)


def test_without_a_network_the_error_says_both_ways_on(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    ways = "hf download timm/resnet18.a1_in1k .*model.pretrained=FOLDER.*model.pretrained=false"
    with pytest.raises(UserError, match=ways):
        files.locate("resnet18", "images")
    with pytest.raises(UserError, match="There is no folder"):
        files.locate(str(tmp_path / "absent"), "images")


def test_weights_that_were_downloaded_without_their_scaling_are_completed(
    vision, monkeypatch, tmp_path
):
    folder = shutil.copytree(vision, tmp_path / "snapshot")

    def download(repository, allow_patterns, local_files_only=False):
        if not local_files_only:
            (folder / "preprocessor_config.json").write_text('{"size": 24}')
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert Backbone.named(DataSettings(backbone="a/b", cache=tmp_path), False).size == 24


@pytest.fixture
def online(monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)


@pytest.mark.slow
@pytest.mark.usefixtures("online")
def test_the_default_text_model_matches_meanings_across_languages(tmp_path):
    notes = Notes(
        "The patient has a fever.", "Der Patient hat Fieber.", "患者发烧了。", "I like jazz."
    )
    features = encoded(notes, files.FOR_TEXTS, tmp_path, 4)[:, :384]
    likeness = torch.cosine_similarity(features[:1], features[1:])
    assert likeness[:2].min() > 0.8
    assert likeness[2] < 0.3


@pytest.mark.slow
@pytest.mark.usefixtures("online")
def test_the_default_image_model_equals_its_own_pipeline(tmp_path):
    import transformers

    pixels = (scans(1, 224) * 255).astype(np.uint8)
    processor = transformers.AutoImageProcessor.from_pretrained(files.FOR_IMAGES, do_resize=False)
    model = transformers.AutoModel.from_pretrained(files.FOR_IMAGES)
    expected = model(**processor(list(pixels[:, 0]), return_tensors="pt")).pooler_output
    actual = encoded(Scans(pixels / np.float32(255)), files.FOR_IMAGES, tmp_path, 1)
    torch.testing.assert_close(actual[:, :384], expected, atol=1e-3, rtol=1e-3)


def test_a_process_keeps_no_tokenizer_that_has_been_replaced(tmp_path):
    data = DataSettings(backbone=tiny_text(tmp_path / "model"), cache=tmp_path)
    before = Backbone.named(data, True).pieces_of("a b")[0].tolist()
    file = tmp_path / "model" / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    file.write_text(json.dumps(tokenizer))
    assert Backbone.named(data, True).pieces_of("b a")[0].tolist() == before
