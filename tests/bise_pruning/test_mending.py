"""Ranking units, and letting the rest stand in for those that are cut."""

import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn

from bise_pruning.graph.analysis import find_structure
from bise_pruning.graph.gates import GatedModel
from bise_pruning.graph.mending import input_moments, mends
from bise_pruning.graph.surgery import cut
from bise_pruning.samples.indexed import Samples
from bise_pruning.search.budget import Budget
from bise_pruning.search.saliency import saliency
from bise_pruning.settings import SearchSettings


def mended(model, plan, inputs):
    smaller = cut(model, plan).requires_grad_(False)
    for name, moments in input_moments(model, plan, inputs.split(8)).items():
        if "in" in plan[name]:
            for key, change in mends(model.get_submodule(name), plan[name], moments).items():
                smaller.get_parameter(f"{name}.{key}").add_(change)
    return smaller


@pytest.mark.parametrize("has_bias", [True, False])
def test_a_mended_layer_predicts_its_lost_inputs_as_ridge_regression_does(has_bias):
    inputs = torch.randn(64, 5) @ torch.randn(5, 5) + 2
    model, kept, lost = nn.Sequential(nn.Linear(5, 3, has_bias)), [0, 2, 4], [3, 1]
    smaller = mended(model, {"0": {"in": lost, "out": [1]}}, inputs)

    spread = inputs.var(0, correction=0) if has_bias else inputs.square().mean(0)
    oracle = Ridge(0.01 * 64 * float(spread.mean()), fit_intercept=has_bias)
    oracle.fit(inputs[:, kept], inputs[:, lost])
    guessed = inputs.clone()
    guessed[:, lost] = torch.tensor(oracle.predict(inputs[:, kept])).float()
    assert torch.allclose(smaller(inputs[:, kept]), model(guessed)[:, [0, 2]], atol=1e-3)


def test_a_channel_that_repeats_another_is_cut_almost_for_free():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 3, padding=1, bias=False))
    model.requires_grad_(False)
    model[0].weight[3], model[0].bias[:] = model[0].weight[1], 0
    images, plan = torch.randn(16, 3, 8, 8), {"0": {"out": [3]}, "2": {"in": [3]}}
    plain, repaired = (
        (own(images) - model(images)).norm()
        for own in (cut(model, plan), mended(model, plan, images))
    )
    assert repaired < 0.03 * plain


def test_saliency_is_the_variance_that_a_unit_adds_to_the_outputs():
    """Unit 0 is large but constant, and unit 1 has the largest weights but hardly counts."""
    model = nn.Sequential(nn.Linear(1, 4), nn.ReLU(), nn.Linear(4, 2)).requires_grad_(False)
    model[0].weight[:, 0], model[0].bias[:] = torch.tensor([0, 10, 1, 2]), 50
    model[2].weight[0], model[2].weight[1] = torch.tensor([5, 0.01, 1, -1]), 0
    inputs, labels = torch.tensor([[-1.0], [1]]).repeat(4, 1), torch.zeros(8, dtype=torch.long)
    structure = find_structure(model, inputs)
    gated = GatedModel(model, structure)
    found = saliency(gated, Samples(inputs.__getitem__, labels, labels[:, None]))
    assert found.tolist() == pytest.approx([0, 0.01, 1, 4], abs=1e-5)
    assert torch.equal(gated(inputs, torch.zeros(4))[0][0], model[2].bias)  # closed is 0 again

    mask = Budget(structure, SearchSettings(mac_sparsity=0.5)).best_for_the_cost(found)
    assert mask.tolist() == [False, False, True, True]


def test_of_units_that_are_worth_the_same_the_dearer_go():
    model = nn.Sequential(nn.Linear(50, 4), nn.ReLU(), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
    structure = find_structure(model, torch.randn(2, 50))
    mask = Budget(structure, SearchSettings(mac_sparsity=0.4)).best_for_the_cost(torch.ones(8))
    assert structure.kept(mask) == {"0": (2, 4), "2": (4, 4)}
