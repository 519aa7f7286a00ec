import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import bise_pruning
from bise_pruning import BiseError, SearchSettings, extract
from bise_pruning.graph.analysis import find_structure
from bise_pruning.graph.gates import GatedModel
from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.weights import GroupWeights, count_groups
from bise_pruning.search.baselines import magnitude_mask, random_mask
from bise_pruning.search.local import LocalSource
from bise_pruning.search.masks import Masks
from bise_pruning.search.schedule import search
from tests.support.runs import same


def shortcut_data(size, rho, seed):
    """Two faint features tell the label; two loud ones follow it with probability rho."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(size) % 2
    bias = torch.where(torch.rand(size, generator=generator) < rho, labels, 1 - labels)
    means = torch.stack([labels, 1 - labels, 3 * bias, 3 - 3 * bias], dim=1)
    return means + 0.35 * torch.randn(size, 4, generator=generator), labels, bias


def network():
    return nn.Sequential(
        nn.Linear(4, 64),
        nn.BatchNorm1d(64),
        nn.ReLU(),
        nn.Linear(64, 32),
        nn.ReLU(),
        nn.Linear(32, 2),
    )


X, Y, B = shortcut_data(2000, 0.98, seed=0)
DATA = TensorDataset(X, Y, B)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(30):
        optimizer.zero_grad()
        functional.cross_entropy(model(X), Y).backward()
        optimizer.step()
    return model


def samples(x, labels, bias):
    return Samples(x.__getitem__, labels, bias[:, None])


def unbiased_accuracy(model):
    x, labels, _ = shortcut_data(2000, 0.5, seed=1)
    return float((copy.deepcopy(model).eval()(x).argmax(1) == labels).float().mean())


@pytest.mark.parametrize(
    "options",
    [
        {"steps": 60},
        {"steps": 60, "validation": TensorDataset(*shortcut_data(500, 0.9, seed=2))},
        {"settings": SearchSettings.paper(epochs=10, probe_epochs=1)},
    ],
    ids=["sampled", "best-on-validation", "paper"],
)
def test_extraction_gives_a_smaller_and_fairer_model(model, options):
    result = extract(model, DATA, head="5", **options)
    assert unbiased_accuracy(result.model) > unbiased_accuracy(model) + 0.1
    assert result.sparsity > 0.1
    assert result.macs[1] < result.macs[0]


def test_the_search_never_sees_the_samples_that_score_it(model, monkeypatch):
    drawn, backward = [], LocalSource.backward

    def watching(self, indices, *rest):
        drawn.append(self.samples.fetch(torch.arange(len(self.samples))))
        return backward(self, indices, *rest)

    monkeypatch.setattr(LocalSource, "backward", watching)
    result = extract(model, DATA, steps=30)
    held = ~torch.isin(X[:, 0], drawn[0][:, 0])
    sizes = count_groups(Y, B[:, None], (2, 2))
    assert (result.scored_on, result.gained) == ("held-out", True)
    assert list(result.accuracy[1].sizes.values()) == (0.2 * sizes).round().flatten().tolist()
    hits = result.model(X[held]).argmax(1) == Y[held]
    assert result.accuracy[1].overall == pytest.approx(float(hits.float().mean()), abs=0.003)
    assert extract(model, DATA, steps=1, holdout=0).scored_on == "training"


def test_it_says_when_nothing_was_gained(model):
    no_shortcut = TensorDataset(X, Y, torch.randint(2, Y.shape))
    with pytest.warns(UserWarning, match="Keep your own model.*nothing was gained"):
        assert not extract(model, no_shortcut, steps=10, sparsity=0.9, progress=False).gained


def test_the_best_masks_are_those_that_score_best_on_validation(model):
    structure = find_structure(model, X)
    gated, masks = (
        GatedModel(model, structure),
        Masks(structure.units, 32, [2], SearchSettings(steps=10, lr=0.6, select="best")),
    )
    weights = GroupWeights.from_counts(count_groups(Y, B[:, None], (2, 2)))
    # Flipped labels, so that the last masks are not the best.
    validation = samples(X, 1 - Y, 1 - B)
    source = LocalSource(gated, masks, samples(X, Y, B), weights, validation)
    seen = [source.mask() for _ in search(source)]
    chosen = structure.mask(masks.chosen)

    def score(mask):
        return float(weights.of(1 - Y, 1 - B[:, None])[gated(X, mask)[0].argmax(1) != Y].sum())

    assert score(chosen) == max(map(score, seen))
    assert score(chosen) > 2 * score(seen[-1])


def test_validation_data_that_is_balanced_already_can_be_scored_as_it_is(model):
    structure, (x, y, b) = find_structure(model, X), shortcut_data(400, 0.5, seed=3)
    masks = Masks(structure.units, 32, [2], SearchSettings(select="best", weigh_validation=False))
    weights = GroupWeights.from_counts(count_groups(Y, B[:, None], (2, 2)))
    training, validation = samples(X, Y, B), samples(x, y, b)
    gated = GatedModel(model, structure)
    source = LocalSource(gated, masks, training, weights, validation)
    assert source.weighted_hits() == (
        int((copy.deepcopy(model).eval()(x).argmax(1) == y).sum()),
        400,
    )


def test_the_callers_model_and_generator_are_untouched(model):
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        result = extract(model, DATA, steps=10, finetune=True)
    assert same(model.state_dict(), before)
    assert model.training
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch.equal(result.pruned[0].weight, model[0].weight[result.masks["0"]])
    assert not torch.equal(result.model[0].weight, result.pruned[0].weight)
    assert torch.equal(result.model[1].running_mean, result.pruned[1].running_mean)


def test_without_bias_labels(model):
    result = extract(model, TensorDataset(X, Y), steps=60)
    assert unbiased_accuracy(result.model) > unbiased_accuracy(model) + 0.1


def test_several_biases_with_any_codes_and_numbers_of_values(model):
    other = (Y + torch.randint(2, Y.shape)) * 10 - 5
    apart = extract(model, TensorDataset(X, Y, B, other), steps=20)
    together = extract(model, TensorDataset(X, Y, torch.stack([B, other], 1)), steps=20)
    assert apart.plan == together.plan != extract(model, DATA, steps=20).plan


def test_a_saved_model_loads_in_a_new_process(model, tmp_path):
    result = extract(model, DATA, steps=20)
    result.save(tmp_path / "pruned.safetensors")
    script = """if True:
        import sys, torch, bise_pruning
        from torch.nn import *
        first = Linear(4, 64), BatchNorm1d(64), ReLU()
        blank = Sequential(*first, Linear(64, 32), ReLU(), Linear(32, 2))
        print(bise_pruning.load(blank, "pruned.safetensors")(torch.eye(4)).tolist())
        assert not {"flwr", "ray", "fl_debias"} & set(sys.modules)
    """
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.strip() == str(result.model(torch.eye(4)).tolist())
    with pytest.raises(BiseError, match="another architecture"):
        bise_pruning.load(nn.Linear(4, 2), tmp_path / "pruned.safetensors")


def test_baselines_keep_as_many_units_in_each_layer(model):
    structure = find_structure(model, X)
    mask = structure.mask(torch.randn(structure.units))
    by_size = magnitude_mask(structure, mask, model)
    assert (
        structure.kept(random_mask(structure, mask))
        == structure.kept(by_size)
        == structure.kept(mask)
    )
    norms, kept = model[0].weight.abs().sum(1), structure.split(by_size)["0"]
    assert norms[kept].min() >= norms[~kept].max()


class Detached(nn.Sequential):
    def forward(self, x):
        return super().forward(x).detach()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dataset": TensorDataset(X, Y, 0 * B)}, "single value"),
        ({"dataset": TensorDataset(X, Y, Y)}, "no conflicting samples"),
        (
            {"dataset": TensorDataset(X, 2 * Y, B)},
            "Sample 1 has the label 2, but that is out of range",
        ),
        ({"dataset": TensorDataset(X, Y + 0.5, B)}, "whole numbers"),
        ({"dataset": DataLoader(DATA)}, "not its DataLoader"),
        ({"dataset": []}, "empty"),
        ({"head": "fc"}, "no head named 'fc'. Did you mean '5'"),
        ({"head": "3"}, "'3' is not the model's head"),
        ({"model": Detached(*network())}, "cannot be traced: no gradient"),
        ({"model": nn.Linear(7, 2)}, "cannot be traced: calling it raised"),
        ({"model": nn.Linear(4, 2)}, "no hidden layer"),
        ({"holdout": 1}, "below 1"),
        ({"stepz": 3}, "stepz"),
        ({"select": "best"}, "needs validation"),
    ],
)
def test_bad_input_names_its_cause(model, change, cause):
    with pytest.raises(BiseError, match=cause):
        extract(**{"model": model, "dataset": DATA} | change)
