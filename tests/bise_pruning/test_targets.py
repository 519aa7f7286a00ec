"""`extract` for several labels, for a number, and with the caller's own loss."""

import copy
from functools import cache

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from bise_pruning import BiseError, FinetuneSettings, extract
from bise_pruning.samples.targets import Classes, Labels, Number
from bise_pruning.samples.tasks import target_for, with_loss


def planted(task, size, rho, seed):
    """Faint patches tell the target. The image's tint follows it with probability rho."""
    torch.manual_seed(seed)
    amounts = torch.rand(size, 2) if task == "number" else torch.randint(2, (size, 2)).float()
    tint = ((amounts[:, 0] > 0.5) ^ (torch.rand(size) > rho)).long()
    images = 0.3 * torch.randn(size, 3, 6, 6)
    images[:, 0, :2, :3] += 0.6 * amounts[:, :1, None]
    images[:, 0, 4:, 3:] += 0.6 * amounts[:, 1:, None]
    images[:, 1:] += 2 * functional.one_hot(tint, 2)[..., None, None]
    return images, amounts[:, 0] if task == "number" else amounts, tint


@cache
def trained(task, seed=0):
    images, labels, _ = planted(task, 1500, 0.97, seed)
    layers = nn.Conv2d(3, 12, 3), nn.ReLU(), nn.Flatten(), nn.Linear(192, 32), nn.ReLU()
    model = nn.Sequential(*layers, nn.Linear(32, labels[0].numel()))
    target, optimizer = target_for(labels, task), torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(1500, (100, 64)):
        optimizer.zero_grad()
        target.loss(model(images[rows]), labels[rows]).backward()
        optimizer.step()
    return model


@torch.no_grad()
def worst_error(task, model, unit=1):
    images, labels, tint = planted(task, 2000, 0.5, 99)
    outputs, first = model(images)[:, 0] / unit, labels.view(2000, -1)[:, 0]
    errors = (outputs - first).abs() if task == "number" else ((outputs > 0) != first).float()
    groups = 2 * (4 * first).long() + tint
    return max(float(errors[groups == group].mean()) for group in groups.unique())


@pytest.mark.parametrize("task", ["labels", "number"])
def test_pruning_and_fine_tuning_improve_the_worst_group(task):
    images, labels, tint = planted(task, 1500, 0.97, 0)
    if task == "labels":
        labels[torch.rand(labels.shape) < 0.2] = torch.nan
    data, tuning = TensorDataset(images, labels, tint), FinetuneSettings(steps=100)
    result = extract(model := trained(task), data, task=task, steps=40, finetune=tuning)
    before, pruned, tuned = (worst_error(task, m) for m in (model, result.pruned, result.model))
    assert tuned < 0.5 * before
    if task == "labels":  # closing gates cannot restore a number's scale
        assert tuned < pruned < 0.9 * before
    assert result.gained


def test_the_unit_of_a_number_changes_nothing():
    images, labels, tint = planted("number", 200, 0.8, 0)

    def answers(unit):
        model, data = copy.deepcopy(trained("number")), TensorDataset(images, labels * unit, tint)
        for weight in model[-1].parameters():
            weight.data *= unit
        tuning = FinetuneSettings(steps=5)
        return extract(model, data, task="number", steps=2, finetune=tuning).model(images) / unit

    torch.testing.assert_close(answers(2**-7), answers(2**7))


def test_a_number_is_scored_by_its_error_in_bands_and_needs_no_bias_labels():
    images, labels, tint = planted("number", 400, 0.9, 0)
    data = TensorDataset(images, 50 + 10 * labels, tint)
    result = extract(model := trained("number"), data, validation=data, steps=2)
    errors = (model(images)[:, 0].detach() - 50 - 10 * labels).abs()
    assert result.accuracy[0].overall == pytest.approx(float(errors.mean()))
    assert result.accuracy[0].worst == max(result.accuracy[0].groups.values())
    assert len(result.accuracy[0].groups) == 8
    assert "balanced error" in repr(result)
    assert extract(model, TensorDataset(*data.tensors[:2]), steps=2).scored_on == "held-out"


def test_several_labels_may_be_keys_and_unknown_ones_are_not_counted():
    images, labels, tint = planted("labels", 100, 0.8, 0)
    rows = [
        {"x": x, "a": bool(a), "b": None if at % 2 else int(b), "bias": own}
        for at, (x, (a, b), own) in enumerate(zip(images, labels, tint, strict=True))
    ]
    sizes = extract(trained("labels"), rows, label=["a", "b"], holdout=0, steps=2).accuracy[0].sizes
    assert sum(sizes.values()) == 150
    assert sizes["label 0 = 1", 0] == int(((labels[:, 0] == 1) & (tint == 0)).sum())


@pytest.mark.parametrize(
    ("target", "labels", "width", "loss"),
    [
        (Classes(), [0, 2, 1], 3, nn.CrossEntropyLoss()),
        (Classes(), [0, 1, 1], 1, nn.BCEWithLogitsLoss()),
        (
            Labels(),
            [[0, 1], [torch.nan, 1], [1, 0]],
            2,
            functional.binary_cross_entropy_with_logits,
        ),
        (Number([], (2 / 3) ** 0.5), [1.0, 2, 3], 1, lambda a, b: 7 * (a - b) ** 2),
    ],
)
def test_the_usual_losses_as_arguments_equal_our_own(target, labels, width, loss):
    outputs, labels = target.shaped(torch.randn(3, width)), torch.tensor(labels)
    own = with_loss(target, loss, labels, width)
    torch.testing.assert_close(own.losses(outputs, labels), target.losses(outputs, labels))


def test_the_callers_loss_steers_the_search():
    data = TensorDataset(*planted("labels", 200, 0.8, 0))
    flat = extract(trained("labels"), data, loss=lambda a, b: 0 * a, gamma=0, steps=9)
    assert flat.sparsity == 0 < extract(trained("labels"), data, gamma=0, steps=9).sparsity


@pytest.mark.parametrize(
    ("labels", "options", "cause"),
    [
        ([[0, 1], [1, 0]], {}, "task='classes' or task='labels'"),
        ([[0, 1], [1, -1]], {}, r"Sample 1 .* 0, 1, or NaN"),
        ([[0, 1, 1], [1, 0, 0]], {}, "2 outputs, and each sample has 3"),
        ([[None, None]], {}, "No sample has a label"),
        ([0.25, 1], {}, "task='number'"),
        ([31, 64], {}, "task='number'"),
        ([2.5, None], {}, "Sample 1 .* one finite number"),
        ([2.5, 2.5], {}, "Every sample has"),
        ([0, [0, 1]], {}, "differ in their number of labels"),
        ([0, 1], {"task": "regression"}, "must be 'classes'"),
        ([0, 0, 1, 1, 0], {"loss": lambda a, b: a.mean()}, "not a mean"),
    ],
)
def test_labels_that_leave_a_doubt_are_named(labels, options, cause):
    rows = [(torch.randn(3, 6, 6), label, at % 2) for at, label in enumerate(labels)]
    with pytest.raises(BiseError, match=cause):
        extract(trained("labels"), rows, **options)
