"""AUC, calibration and rules from counts that add, beside what the scores themselves give."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from fl_debias.data.dataset import Schema
from fl_debias.models.decision import Decision
from fl_debias.scores import binary
from fl_debias.scores.offsets import fit_offsets
from fl_debias.scores.risks import Risks

TWO, THREE = (Schema(list(names), {}, {}) for names in ("ny", "abc"))
EDGES = binary.edges_for(1, 1024)


def histogram(scores, truths, edges=EDGES):
    return binary.count_scores(scores, truths, binary.everyone(len(scores)), 1, edges)


@given(
    st.integers(0, 1000),
    st.sampled_from([12, 300, 5000]),
    st.sampled_from([1e-4, 0.01, 1, 40]),
    st.sampled_from([0, -3, 25]),
    st.booleans(),
)
def test_auc_is_scikit_learns_however_the_scores_are_crowded(seed, rows, scale, shift, has_ties):
    torch.manual_seed(seed)
    truths = torch.arange(rows)[:, None] % 3 // 2
    scores = truths + torch.randn(rows, 1)
    scores = shift + scale * (scores.round() if has_ties else scores)
    clients = torch.randperm(rows).chunk(3)

    def count(edges):
        return sum(histogram(scores[c], truths[c], edges) for c in clients)

    expected, counts = roc_auc_score(truths, scores), binary.resolve(count, binary.edges_for(1))[1]
    assert binary.auc(counts[0, 0]) == pytest.approx(expected, abs=0.0011)
    assert binary.exact_figures(scores, truths)["auc"] == pytest.approx(expected)


def test_calibration_of_two_bins_leaves_out_what_is_unknown():
    scores = torch.tensor([0.25, 0.25, 0.25, 0.25, 0.85, 0.5]).logit()[:, None]
    truths = torch.tensor([0, 0, 1, 1, 0, -1])[:, None]
    assert binary.exact_figures(scores, truths) == pytest.approx(
        {"auc": 1 / 3, "predicted_rate": 0.37, "observed_rate": 0.4, "calibration_error": 0.37}
    )


def test_one_class_has_no_auc():
    assert binary.exact_figures(torch.randn(5, 1), torch.ones(5, 1).long())["auc"] is None


def known_risks(rows):
    """A model that is twice too sure, and was trained as if the labels were equally common."""
    odds = 1.5 * torch.randn(rows) - 3.5
    outputs = torch.stack([torch.zeros(rows), 2 * (odds + 3)], 1)
    return odds.sigmoid(), outputs, torch.bernoulli(odds.sigmoid()).long()


def fitted(schema, train, validation):
    task = schema.task
    counts = (histogram(task.scores(z), task.truths(y)) for z, y in (train, validation))
    return Risks.of(task, EDGES, *counts)


def test_probabilities_become_the_true_risks_and_the_rule_finds_its_share():
    torch.manual_seed(0)
    risks = fitted(TWO, known_risks(40_000)[1:], known_risks(4000)[1:])
    truth, outputs, labels = known_risks(40_000)
    rates = labels.double().mean()[None]
    values, answers = Decision(TWO, risks.decision("sensitivity", 0.9, rates))(outputs)
    assert (values[:, 1] - truth).abs().mean() < 0.003
    assert answers[labels == 1].float().mean() == pytest.approx(0.9, abs=0.015)
    assert risks.decision("balanced", None, rates)["thresholds"] == pytest.approx(rates, abs=0.015)
    assert risks.decision("likeliest", None, rates)["thresholds"] == [0.5]


def test_training_rows_that_were_learnt_by_heart_do_not_count():
    torch.manual_seed(0)
    labels = torch.arange(4000) % 2
    learnt = 5.0 * torch.stack([1 - labels, labels], 1), labels
    risks = fitted(TWO, learnt, known_risks(2000)[1:])
    assert risks.fitted[0].tolist() == pytest.approx([0.5, -3], abs=0.3)


@pytest.mark.parametrize("skew", [0, 2])
def test_three_classes_are_calibrated_and_a_sound_model_keeps_its_answers(skew):
    torch.manual_seed(0)
    logits = 1.5 * torch.randn(6000, 3)
    labels = logits.softmax(1).multinomial(1)[:, 0]
    outputs = 2 * logits + torch.tensor([skew, 0, 0])
    risks = fitted(THREE, (outputs[:5000], labels[:5000]), (outputs[5000:], labels[5000:]))
    values, answers = Decision(THREE, risks.decision("likeliest", None, torch.ones(3) / 3))(outputs)
    errors = [(own - logits.softmax(1)).abs().mean() for own in (values, outputs.softmax(1))]
    assert errors[0] < errors[1] / 3
    assert torch.equal(answers, values.argmax(1))
    assert torch.equal(answers, outputs.argmax(1)) == (not skew)


LINES = torch.tensor([-1.0, 0, 1, 2])


def test_the_goals_draw_different_lines():
    counts = torch.tensor([[[10, 45, 20, 20, 5], [0, 0, 6, 8, 6]]])
    rules = "balanced", "worst-group", "accuracy", "sensitivity"
    assert [-float(fit_offsets(LINES, counts, rule, 0.7)) for rule in rules] == [0, 1, 2, 1]


def test_a_value_with_few_rows_gets_the_common_line():
    many, few = [[10, 35, 15, 30, 10], [0, 1, 3, 1, 15]], [[5, 0, 0, 0, 0], [0, 2, 0, 0, 0]]
    assert fit_offsets(LINES, torch.tensor([many, few]), "accuracy").tolist() == [-2, -2]
