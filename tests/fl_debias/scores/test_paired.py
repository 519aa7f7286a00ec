"""A change is claimed only where the rows on which two models disagree support it."""

import pytest
import torch
from scipy import stats

from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.weights import count_groups
from fl_debias.data.dataset import Schema
from fl_debias.scores.counts import count_hits
from fl_debias.scores.fairness import Repeats, accuracy_intervals
from fl_debias.scores.paired import changes, count_disagreements

SHAPE, TASK = (2, 2), Schema(["no", "yes"], {}, {}).task


def rows(count):
    numbers = torch.arange(count)
    return Samples(torch.zeros_like, numbers % 2, numbers[:, None] // 2 % 2)


def compared(samples, old, new, is_paired=True, repeats=1):
    outputs = [torch.nn.functional.one_hot(own, 2).float() for own in (old, new)]
    sums = [
        dict(zip(("hits", "rows"), count_hits(answers, samples, SHAPE), strict=True))
        | {"predicted": count_groups(answers, samples.biases, SHAPE)}
        for answers in (old, new)
    ]
    split = count_disagreements(TASK, *outputs, samples, SHAPE) if is_paired else None
    return {c["measure"]: c for c in changes(TASK, *sums, split, Repeats(repeats, repeats))}


def wrong_on(samples, wrong):
    answers = samples.labels.clone()
    answers[wrong] ^= 1
    return answers


def test_one_patient_is_no_clear_change():
    samples = rows(230)
    found = compared(samples, wrong_on(samples, slice(40)), wrong_on(samples, slice(39)))
    assert {change["finding"] for change in found.values()} == {"unclear"}


def test_accuracy_gets_mcnemars_test_shared_among_five_measures():
    samples = rows(1000)
    old, new = wrong_on(samples, slice(200)), wrong_on(samples, slice(40, 215))
    found = compared(samples, old, new)["accuracy"]
    assert (found["before"], found["after"]) == pytest.approx((0.8, 0.825))
    assert found["p"] == pytest.approx(5 * stats.chi2.sf((40 - 15) ** 2 / (55 + 1), 1))
    assert found["finding"] == "better"
    assert compared(samples, new, old)["accuracy"]["finding"] == "worse"
    assert compared(samples, old, new, is_paired=False)["accuracy"]["finding"] == "unclear"
    assert compared(samples, old, new, repeats=10)["accuracy"]["finding"] == "unclear"


def test_a_mended_group_is_better_and_so_are_its_gaps():
    samples = rows(800)
    found = compared(samples, wrong_on(samples, slice(1, 400, 4)), wrong_on(samples, slice(40)))
    assert {change["finding"] for change in found.values()} == {"better"}


@pytest.mark.parametrize("count", [40, 400])
def test_equally_good_models_are_told_apart_one_time_in_twenty_at_most(count):
    samples, claims = rows(count), 0
    for _ in range(300):
        old, new = (wrong_on(samples, torch.rand(count) < 0.25) for _ in range(2))
        claims += any(c["finding"] != "unclear" for c in compared(samples, old, new).values())
    assert claims <= 15


def test_copies_of_a_row_do_not_narrow_an_interval():
    test = torch.tensor([[[30, 20], [25, 35]], [[40, 40], [40, 40]]])
    once, copied = (
        accuracy_intervals(test, Repeats()),
        accuracy_intervals(10 * test, Repeats(10, 10)),
    )
    for measure, interval in once.items():
        assert copied[measure] == pytest.approx(interval, abs=0.003)
