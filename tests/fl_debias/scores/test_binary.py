"""AUC and calibration from counts that add, beside scikit-learn's from the scores."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from fl_debias.scores import binary


@given(
    st.integers(0, 1000),
    st.sampled_from([12, 300, 5000]),
    st.sampled_from([1e-4, 0.01, 1, 40]),
    st.sampled_from([0, -3, 25]),
    st.booleans(),
)
def test_auc_is_scikit_learns_however_the_scores_are_crowded(seed, rows, scale, shift, has_ties):
    torch.manual_seed(seed)
    labels = torch.arange(rows) % 3 // 2
    scores = labels + torch.randn(rows)
    scores = shift + scale * (scores.round() if has_ties else scores)
    everyone, clients = torch.zeros(rows, 1).long(), torch.randperm(rows).chunk(3)

    def count(edges):
        return sum(
            binary.count_scores(scores[c], labels[c], everyone[c], 1, edges) for c in clients
        )

    expected = roc_auc_score(labels, scores)
    assert binary.auc(binary.resolve(count)[1][0]) == pytest.approx(expected, abs=0.005)
    assert binary.exact_figures(scores, labels)["auc"] == pytest.approx(expected)


def test_calibration_of_two_bins():
    scores = torch.tensor([0.25, 0.25, 0.25, 0.25, 0.85]).logit()
    assert binary.exact_figures(scores, torch.tensor([0, 0, 1, 1, 0])) == pytest.approx(
        {"auc": 1 / 3, "predicted_rate": 0.37, "observed_rate": 0.4, "calibration_error": 0.37}
    )


def test_one_class_has_no_auc():
    assert binary.exact_figures(torch.randn(5), torch.ones(5).long())["auc"] is None
