"""The parts of fine-tuning, against exact numbers, and together in `extract`."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from bise_pruning import BiseError, FinetuneSettings, extract
from bise_pruning.finetune import invariance, worst_group
from bise_pruning.finetune.loop import finetune
from bise_pruning.finetune.sampling import Sampling
from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.weights import GroupWeights, count_groups


def sampling_of(counts, **settings):
    return Sampling.of(counts, GroupWeights.of_any(counts), FinetuneSettings(**settings))


def test_the_offsets_are_the_labels_chances_among_the_tempered_draws():
    counts = torch.tensor([[900, 25], [100, 400]])
    sampling = sampling_of(counts, sampling_power=0.5, logit_adjustment=2)
    drawn = sampling.weights.table * counts
    torch.testing.assert_close(drawn / drawn[0, 1], torch.tensor([[6.0, 1], [2, 4]]))
    torch.testing.assert_close(sampling.offsets, 2 * torch.tensor([[0.75, 0.25], [0.2, 0.8]]).log())
    assert torch.equal(sampling.emphasised(counts).offsets, sampling.offsets)


def test_an_empty_group_does_not_rule_its_label_out():
    counts = torch.tensor([[[50, 0], [0, 0]], [[30, 40], [0, 25]]])
    offsets = sampling_of(counts, logit_adjustment=1).offsets
    assert offsets.isfinite().all()
    torch.testing.assert_close(offsets.exp().sum(-1), torch.ones(2, 2))


def test_logit_adjustment_leaves_the_model_nothing_to_learn_from_the_bias():
    counts = torch.tensor([[360, 40], [40, 360]])
    groups = torch.arange(4).repeat_interleave(counts.flatten())
    biases = (groups % 2)[:, None]
    samples = Samples(lambda at: biases[at] * 2.0 - 1, groups // 2, biases)

    def odds(adjustment):
        torch.manual_seed(0)
        model, changes = nn.Linear(1, 2), {"sampling_power": 0.5, "logit_adjustment": adjustment}
        recipe = FinetuneSettings(steps=150, batch_size=500, lr=0.1, **changes)
        finetune(model, "", samples, sampling_of(counts, **changes), recipe)
        return model(torch.ones(1)).diff().exp().item()

    assert [odds(0), odds(1)] == pytest.approx([3, 1], rel=0.1)


def test_only_another_bias_value_of_the_same_label_is_a_partner(monkeypatch):
    monkeypatch.setattr(invariance, "TEMPERATURE", 1)
    features, labels = torch.tensor([[2.0, 0], [3, 0], [0, 1]]), torch.tensor([0, 0, 1])
    loss = invariance.contrastive_loss(features, labels, torch.tensor([[0, 5], [0, 6], [1, 5]]))
    assert float(loss) == pytest.approx(math.log(1 + 1 / math.e))
    assert invariance.contrastive_loss(features, labels, labels[:, None]) == 0


def test_mixing_moves_the_statistics_and_keeps_the_pattern():
    torch.manual_seed(0)
    pattern = torch.tensor([[1.0, -1], [-1, 1]])
    level = torch.arange(1.0, 401).view(-1, 1, 1, 1)
    mixed = invariance.mix_statistics(level * (pattern + 3), share=0.5)
    new_level = mixed.mean((2, 3), keepdim=True) / 3
    torch.testing.assert_close(mixed, new_level * (pattern + 3), rtol=1e-4, atol=1e-3)
    assert 0.5 < new_level.isclose(level).float().mean() < 0.8


def test_mixing_follows_the_first_convolution_called_and_leaves_no_hook(monkeypatch):
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.second, self.first = nn.Conv1d(5, 2, 1), nn.Conv1d(3, 5, 1)

        def forward(self, x):
            return self.second(self.first(x))

    widths, model = [], Backwards()
    monkeypatch.setattr(invariance, "mix_statistics", lambda x, _: widths.append(x.shape[1]))
    with invariance.mixing(model, 1):
        model(torch.ones(2, 3, 4))
    model(torch.ones(2, 3, 4))
    assert widths == [5]


def test_weights_move_by_the_errors():
    counts = torch.full((2, 2), 100_000)
    hits = torch.stack([torch.tensor([[90_000, 90_000], [40_000, 90_000]]), counts])
    emphasis = worst_group.moved(torch.ones(2, 2), hits, counts, rate=2)
    expected = torch.tensor([[1, 1], [math.e, 1]]) * 4 / (3 + math.e)
    torch.testing.assert_close(emphasis, expected, rtol=1e-3, atol=0)


def test_a_tiny_group_that_is_always_wrong_cannot_take_over():
    counts, emphasis = torch.tensor([[500, 2], [0, 500]]), torch.ones(2, 2)
    hits = torch.stack([torch.tensor([[450, 0], [0, 450]]), counts])
    for _ in range(100):
        emphasis = worst_group.moved(emphasis, hits, counts, rate=2)
    assert emphasis[0, 1] == pytest.approx(1.1)
    assert emphasis[counts > 2].sum() > 1


@pytest.mark.parametrize(("total", "moves"), [(1, 0), (5, 4), (20, 19), (333, 19)])
def test_the_number_of_moves_does_not_grow_with_the_schedule(total, moves):
    assert sum(worst_group.moves_after(done + 1, total) for done in range(total)) == moves


def test_counting_thins_only_large_groups_and_leaves_the_model_as_it_was(monkeypatch):
    monkeypatch.setattr(worst_group, "SAMPLES_COUNTED", 200)
    torch.manual_seed(0)
    labels = (torch.arange(2030) < 30).long()
    samples = Samples(
        lambda at: torch.tensor([[0.0, 1]]).expand(len(at), 2), labels, labels[:, None]
    )
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout().eval())
    hits, asked = worst_group.count_hits(model, samples, torch.tensor([[2000, 0], [0, 30]]))
    assert hits.tolist() == [[0, 0], [0, 30]]
    assert 70 < asked[0, 0] < 130
    assert [layer.training for layer in model] == [True, False]
    assert not model[0].running_mean.any()


def noisy_group():
    """Label 1 with bias 1 lies closer to label 0 than the rest does."""
    torch.manual_seed(0)
    groups = torch.arange(4).repeat_interleave(torch.tensor([900, 300, 300, 500]))
    x = torch.tensor([-1.0, -1, 2, 0])[groups, None] + 0.7 * torch.randn(len(groups), 1)
    model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 2))
    return model, TensorDataset(x, groups // 2, groups % 2)


def test_extract_serves_the_worst_group():
    model, data = noisy_group()
    x, labels, biases = data.tensors

    def worst(**options):
        right = extract(model, data, steps=2, lr=0.01, **options).model(x).argmax(1) == labels
        hits, rows = (
            count_groups(labels[at], biases[at, None], (2, 2)) for at in (right, slice(None))
        )
        return (hits / rows).min()

    assert worst(goal="worst-group") > 0.73 > 0.66 > worst(finetune=True)


@pytest.mark.parametrize(
    "part",
    [{"sampling_power": 0.5}, {"logit_adjustment": 1}, {"contrast": 1}, {"mix_statistics": 1}],
)
def test_each_part_reaches_a_model_with_a_convolution_for_a_head(part):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    )
    groups = torch.arange(4).repeat_interleave(torch.tensor([60, 3, 25, 40]))
    data = TensorDataset(torch.randn(len(groups), 1, 5, 5), groups // 2, groups % 2)
    plain, changed = (
        extract(model, data, steps=1, lr=0.01, finetune=FinetuneSettings(steps=2, **given)).model
        for given in ({}, part)
    )
    assert not torch.equal(plain[0].weight, changed[0].weight)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in changed.modules())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"goal": "worst"}, "goal"),
        ({"finetune": FinetuneSettings(mix_statistics=1)}, "convolution"),
    ],
)
def test_extract_refuses_what_it_cannot_do(options, cause):
    with pytest.raises(BiseError, match=cause):
        extract(*noisy_group(), **options)
