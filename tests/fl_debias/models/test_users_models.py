import copy
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from bise_pruning.graph.calling import steady
from fl_debias import load_model
from fl_debias.base import seeds
from fl_debias.base.errors import UserError
from fl_debias.base.tensors import snapshot
from fl_debias.data.dataset import Schema
from fl_debias.inference.export import export
from fl_debias.models.build import ModelSettings, build_model, example_inputs
from fl_debias.models.rehearsal import rehearse
from fl_debias.models.saved import SavedModel
from fl_debias.models.split import split
from tests.bise_pruning import zoo
from tests.support.runs import QUICK, run, same

CPU = torch.device("cpu")
X, Y, B = zoo.samples()
SCHEMA = Schema(["no", "yes"], {}, {"kind": "image", "shape": list(zoo.SHAPE)})
HEADLESS = ("temperature", "functional_head", "cosine_head", "convolutional_head")


def channels_last(x):
    """As the data layer hands images over."""
    return torch.empty(x.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2).copy_(x)


def built(name, seed=0, schema=SCHEMA):
    settings = ModelSettings(name=f"{zoo.__name__}:{name}")
    return build_model(settings, schema, seed), settings


def rehearsed(monkeypatch, build, prunes=True):
    monkeypatch.setattr(zoo, "tried", build, raising=False)
    return rehearse(*built("tried"), SCHEMA, X[:8], Y[:8], prunes)


@pytest.mark.parametrize("name", zoo.MODELS)
def test_a_split_model_predicts_as_the_users_does_and_passes_the_rehearsal(name):
    model, settings = built(name)
    with seeds.seeded(0, "model"):
        theirs = getattr(zoo, name)()
        theirs.eval()
        theirs(X[:2].clone())
    assert model.has_own_head == (name not in HEADLESS)
    placed = copy.deepcopy(model).placed(CPU)
    with steady():
        expected = zoo.probabilities(name, theirs(X.clone()))
        for rows in (1, 5):
            torch.testing.assert_close(placed(channels_last(X[:rows])).softmax(1), expected[:rows])
    placed.train()(X).sum().backward()
    for part in (placed, placed.extractor):
        copy.deepcopy(part)

    before, state = snapshot(model), torch.get_rng_state()
    notes = " ".join(rehearse(model, settings, SCHEMA, channels_last(X[:8]), Y[:8], True))
    assert all(layer in notes and why in notes for layer, why in zoo.MODELS[name].items())
    assert same(snapshot(model), before)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(weight.grad is None for weight in model.parameters())


def test_grey_images_may_be_viewed_too():
    model = split(zoo.plain((1, 8, 8)), X[:4, :1]).placed(CPU)
    assert model(channels_last(X[:, :1])).shape == (len(X), 2)


def test_only_models_of_stock_layers_go_channels_last():
    stock = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 2))
    ours = build_model(ModelSettings(), SCHEMA, 0)
    for model, fast in ((split(stock, X), True), (ours, True), (built("plain")[0], False)):
        weight = next(model.placed(CPU).parameters())
        assert weight.is_contiguous(memory_format=torch.channels_last) == fast


def test_the_users_object_is_never_changed():
    theirs = zoo.squeezing().double()
    before = snapshot(theirs)
    split(theirs, X.double()).placed(CPU).train()(X.double())
    assert same(snapshot(theirs), before)
    assert theirs.training
    assert isinstance(theirs.fc, nn.Linear)


def test_a_module_in_memory_keeps_its_weights_and_is_not_shared():
    theirs, settings = zoo.plain(), ModelSettings(name="memory")
    model = build_model(settings.holding(theirs), SCHEMA, seed=3)
    assert rehearse(model, settings.holding(theirs), SCHEMA, X, Y, True) == []
    assert torch.equal(model(X), theirs(X))
    assert set(model.parameters()).isdisjoint(theirs.parameters())
    with pytest.raises(UserError, match="model="):
        build_model(settings, SCHEMA, 0)


def reloaded(name, seed):
    model, settings = built(name, seed)
    plan = {"extractor.body.conv": {"out": []}, "extractor.body.first": {"in": []}}
    SavedModel(settings, SCHEMA, snapshot(model), plan).save(Path("model"))
    return model, SavedModel.read(Path("model")).build().placed(CPU)


def test_frozen_layers_ties_and_buffers_survive_a_cut_and_the_disk():
    assert not reloaded("frozen", 1)[1].extractor.body.first.weight.requires_grad
    body = reloaded("tied", 1)[1].extractor.body
    assert body.third.weight is body.second.weight
    model, loaded = reloaded("buffers", 1)
    assert torch.equal(loaded(X), model(X))
    assert not same(snapshot(model), snapshot(built("buffers", 2)[0]))


class Normalised(nn.Linear):
    def forward(self, x):
        return super().forward(nn.functional.normalize(x))


@pytest.mark.parametrize("head", [nn.Linear(12, 2, bias=False), Normalised(12, 2)])
def test_any_head_absorbs_an_offset(head):
    model, offset = split(zoo.variant(zoo.having(fc=lambda _: head))(), X), torch.randn(12)
    expected = model.head(model.extractor(X) + offset)
    model.absorb(offset)
    torch.testing.assert_close(model(X), expected)


def test_inputs_may_be_integers(monkeypatch):
    schema = Schema(["no", "yes"], {}, {"kind": "vector", "shape": [5], "integers": True})
    layers = nn.EmbeddingBag(3, 8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)
    monkeypatch.setattr(zoo, "words", nn.Sequential(*layers), raising=False)
    assert example_inputs(schema).dtype == torch.int64
    assert rehearse(*built("words", 0, schema), schema, torch.randint(3, (8, 5)), Y, True) == []


def _only_in_training(change):
    return zoo.variant(middle=lambda s, x: change(s, x) if s.training else s.second(x))


def _unsaved_noise(model):
    shift = random.random()
    model.second.register_forward_hook(lambda layer, args, output: output + shift)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (_only_in_training(lambda s, x: s.second(x[:, :5])), "trained: .* layer 'second'"),
        (_only_in_training(lambda s, x: s.second(x * np.nan)), "NaN, in the layer 'second'"),
        (_only_in_training(lambda s, x: s.second(x).sigmoid().mul_(2)), "back to '(second|third)"),
        (zoo.variant(flatten=lambda s, x: s.conv(x).view(4, -1)), "in the layer 'first'"),
        (zoo.variant(lambda model: model.requires_grad_(False)), "every layer is frozen"),
        (zoo.variant(end=lambda s, x: x if s.training else s.fc(x)), "in train mode"),
        (zoo.variant(_unsaved_noise), "predicts otherwise, from 'second' on"),
        (zoo.variant(get_extra_state=lambda self: "v1"), "'_extra_state' is not a tensor"),
        (lambda *_: nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), "set bise.enabled=false"),
        (lambda *_: nn.Sequential(nn.Flatten(), nn.Linear(99, 2)), "in the layer '1'"),
        (lambda *_: zoo.plain(classes=3), "3 outputs for 2 classes"),
        (lambda *_: "a model", "must be an nn.Module"),
    ],
)
def test_what_would_fail_later_is_named_at_once(monkeypatch, build, cause):
    with pytest.raises(UserError, match=cause):
        rehearsed(monkeypatch, build)


def test_a_run_that_does_not_prune_needs_nothing_to_remove(monkeypatch):
    linear = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
    assert rehearsed(monkeypatch, linear, prunes=False) == []


@pytest.mark.parametrize("name", ["quickstart", "weight_norm_head", "cosine_head"])
def test_a_whole_run(name, tmp_path):
    np.savez("data.npz", x=X.numpy(), y=Y.numpy(), bias=B.numpy())
    words = [word for word in QUICK if "width" not in word]
    words += [
        "rounds=1",
        "clients=2",
        "analysis=false",
        "data.path=data.npz",
        f"model.name={zoo.__name__}:{name}",
    ]
    folder = run(tmp_path / "run", *words, preset=None)
    load = partial(load_model, folder.path, trust=[f"{zoo.__name__}:{name}"])
    whole, final = load("global"), load("finetuned", "0")
    assert sum(map(torch.numel, final.parameters())) < sum(map(torch.numel, whole.parameters()))
    assert final(X[:1]).shape == (1, 2)
    if name == "quickstart":
        assert export(folder, None, "torch", None, None)[1] < 1e-5
