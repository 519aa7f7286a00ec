"""BISE's formulas against numbers worked out by hand or in NumPy, without autograd."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from bise_pruning import SearchSettings
from bise_pruning.graph.analysis import find_structure
from bise_pruning.graph.gates import GatedModel, straight_through
from bise_pruning.samples.indexed import Samples, draw
from bise_pruning.samples.weights import GroupWeights, count_groups
from bise_pruning.search.local import LocalSource
from bise_pruning.search.masks import Masks
from bise_pruning.search.objective import mutual_information


def softmax(logits):
    exp = np.exp(logits)
    return exp / exp.sum(1, keepdims=True)


def test_one_mask_step_matches_finite_differences_in_numpy():
    rng = np.random.default_rng(0)
    x, first, head, probe = (rng.normal(size=s) for s in [(10, 3), (4, 3), (2, 4), (2, 4)])
    labels = np.array([0, 0, 0, 0, 0, 1, 1, 1, 1, 1])
    bias = np.array([0, 0, 0, 0, 1, 1, 1, 1, 1, 0])
    logits, tau, gamma = np.array([0.3, -0.2, 0.0, 0.5]), 0.5, 2.0

    conflicting = labels != bias
    weights = np.where(conflicting, 1 / (2 * 0.2), 1 / (2 * 0.8))
    hidden = np.maximum(x @ first.T, 0)

    def loss(gates):
        features = hidden * gates
        entropy = -np.log(softmax(features @ head.T)[np.arange(10), labels])
        joint = np.eye(2)[bias[conflicting]].T @ softmax(features[conflicting] @ probe.T) / 2
        information = (joint * np.log(joint / np.outer(joint.sum(1), joint.sum(0)))).sum()
        return (weights * entropy).mean() + gamma * information / np.log(2)

    gates, soft = (logits >= 0) * 1.0, 1 / (1 + np.exp(-logits / tau))
    by_gate = np.array([(loss(gates + d) - loss(gates - d)) / 2e-6 for d in np.eye(4) * 1e-6])
    expected_logits = logits - 0.01 * (by_gate * soft * (1 - soft) / tau + 1e-4 * logits)
    errors = softmax((hidden * gates) @ probe.T) - np.eye(2)[bias]
    expected_probe = probe - 0.1 * (errors.T @ (hidden * gates) / 10 + 1e-4 * probe)

    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.ReLU(), nn.Linear(4, 2, bias=False))
    model.load_state_dict({"0.weight": torch.tensor(first), "2.weight": torch.tensor(head)})
    inputs = torch.tensor(x).float()
    samples = Samples(inputs.__getitem__, torch.tensor(labels), torch.tensor(bias)[:, None])
    masks = Masks(4, 4, [2], SearchSettings.paper(gamma=gamma))
    masks.load_state_dict(
        {"logits": torch.tensor(logits), "probes.0.weight": torch.tensor(probe)}, strict=False
    )
    table = GroupWeights.from_counts(
        count_groups(samples.labels, samples.biases, (2, 2)), "aligned"
    )
    search = LocalSource(GatedModel(model, find_structure(model, inputs)), masks, samples, table)

    assert search.epoch(round_=11) == pytest.approx(loss(gates), rel=1e-5)
    assert abs(expected_logits - logits).min() > 1e-5
    np.testing.assert_allclose(masks.logits.detach(), expected_logits, atol=1e-7)
    np.testing.assert_allclose(masks.probes[0].weight.detach(), expected_probe, atol=1e-6)


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_the_mask_optimiser_equals_torchs(name):
    masks = Masks(5, 2, [2], SearchSettings(optimizer=name, lr=0.05))
    twin = masks.logits.detach().clone().requires_grad_()
    reference = {
        "sgd": torch.optim.SGD([twin], 0.05, momentum=0.9, weight_decay=1e-4),
        "adam": torch.optim.Adam([twin], 0.05, betas=(0.7, 0.95)),
    }[name]
    for gradient in torch.randn(6, 5):
        masks.logits.grad, twin.grad = gradient.clone(), gradient.clone()
        masks.step(6)
        reference.step()
    torch.testing.assert_close(masks.logits, twin)


def test_the_papers_probe_optimiser_equals_torchs_across_a_checkpoint():
    masks, twin = Masks(5, 3, [2], SearchSettings.paper()), nn.Linear(3, 2)
    masks.probes[0].load_state_dict(twin.state_dict())
    reference = torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    for x in torch.randn(6, 3):
        state, masks = masks.state_dict(), Masks(5, 3, [2], SearchSettings.paper())
        masks.load_state_dict(state)
        for probe in (masks.probes[0], twin):
            probe(x).square().sum().backward()
        masks.step_probes()
        reference.step()
        reference.zero_grad()
    torch.testing.assert_close(masks.probes[0].state_dict(), twin.state_dict())
    stored = {"logits", "momentum", "variance", "steps", "probes.0.weight", "probes.0.bias"}
    assert Masks(5, 3, [2], SearchSettings()).state_dict().keys() == stored


def test_each_holder_searches_on_its_share_of_max_rows():
    x, labels = torch.arange(60.0)[:, None], torch.arange(60) % 2
    model = nn.Sequential(nn.Linear(1, 4), nn.Linear(4, 2))
    parts = (
        GatedModel(model, find_structure(model, x)),
        Masks(4, 4, [2], SearchSettings(max_rows=50)),
        Samples(x.__getitem__, labels, labels[:, None]),
        GroupWeights.of_any(torch.ones(2, 2)),
    )
    assert len(LocalSource(*parts).samples) == 50
    one, other = (LocalSource(*parts, total_rows=100).samples for _ in range(2))
    assert len(one) == 30
    assert torch.equal(one.fetch(torch.arange(30)), other.fetch(torch.arange(30)))


def test_the_gate_is_hard_forward_and_a_sigmoid_backward():
    logits = torch.tensor([0.0, -0.5], requires_grad=True)
    gates = straight_through(logits >= 0, logits, tau=0.5)
    gates.sum().backward()
    assert gates.tolist() == [1, 0]
    assert logits.grad.tolist() == pytest.approx([0.5, 0.393224], abs=1e-6)


def test_the_papers_schedule():
    paper = SearchSettings.paper()
    assert [paper.tau(epoch) for epoch in (1, 10, 11, 100)] == [1, 1, 0.5, 1 / 512]
    assert [epoch for epoch in range(1, 101) if paper.trains_probes(epoch)] == list(
        range(1, 100, 10)
    )


def test_mutual_information_at_its_extremes():
    bias = torch.tensor([0, 1, 2])
    assert mutual_information(100 * torch.eye(3), bias) == pytest.approx(1)
    assert mutual_information(torch.zeros(3, 3), bias) == pytest.approx(0, abs=1e-6)
    assert mutual_information(100 * torch.eye(3)[:1], bias[:1]) == 0


def test_mutual_information_has_a_finite_gradient_for_a_value_absent_and_barely_guessed():
    logits = torch.tensor([[0.0, 0, -32], [0, 0, -32]], requires_grad=True)
    mutual_information(logits, torch.tensor([0, 1])).backward()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("weighting", ["aligned", "group"])
def test_weights_at_rho_099_are_the_papers(weighting):
    counts = torch.full((10, 10), 10).fill_diagonal_(8910)
    table = GroupWeights.from_counts(counts, weighting).table
    assert table[3, 3] == pytest.approx(1 / (10 * 0.99))
    assert table[3, 4] == pytest.approx(9 / (10 * 0.01))


def test_two_biases_multiply():
    left, right = torch.tensor([[99, 1], [1, 99]]), torch.tensor([[19, 1], [1, 19]])
    table = GroupWeights.from_counts(left[:, :, None] * right[:, None, :], "aligned").table
    expected = [1 / (0.99 * 0.95), 1 / (0.99 * 0.05), 1 / (0.01 * 0.95), 1 / (0.01 * 0.05)]
    assert table[0].flatten().tolist() == pytest.approx(expected)


def test_groups_that_do_not_pair_up_weigh_alike_and_conflict_when_rare():
    counts = torch.tensor([[500, 40, 60], [100, 200, 100]])
    weights = GroupWeights.from_counts(counts)
    torch.testing.assert_close(weights.table, 1000 / (6 * counts))
    assert weights.conflicts[0].tolist() == [[False, True, True], [True, False, False]]


def test_a_group_of_one_is_tamed():
    table = GroupWeights.from_counts(torch.tensor([[1000, 1], [100, 1000]])).table
    assert table[0, 1] / table[0, 0] == pytest.approx(1000 / 5)


@given(st.lists(st.integers(1, 300), min_size=6, max_size=6))
def test_group_weights_average_one(cells):
    counts = torch.tensor(cells).view(2, 3) + torch.tensor([[10**6, 0, 0], [0, 0, 0]])
    table = GroupWeights.from_counts(counts).table
    assert math.isclose((table * counts).sum(), counts.sum(), rel_tol=1e-5)


def test_draws_follow_the_weights():
    shares = draw(torch.tensor([1.0, 0.0, 3.0]), 20_000).bincount() / 20_000
    assert shares.tolist() == pytest.approx([0.25, 0, 0.75], abs=0.01)
