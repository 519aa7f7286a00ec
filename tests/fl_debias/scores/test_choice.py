"""The stage to use, and where to draw a line between two classes, from counts."""

import pytest
import torch

from fl_debias.scores.choice import choose
from fl_debias.scores.offsets import fit_offsets

TRAINING = torch.tensor([[900, 100], [100, 900]])
ROWS = torch.tensor([[360, 40], [40, 360]])


def stages(rows=ROWS, **hits):
    return {name: torch.stack([torch.tensor(own), rows]) for name, own in hits.items()}


THREE = stages(
    first=[[360, 20], [20, 360]],  # 95% overall, 75% balanced, 50% at worst
    second=[[340, 38], [26, 340]],  # 93, 87 and 65
    third=[[288, 32], [32, 288]],  # 80, 80 and 80
)


@pytest.mark.parametrize(
    ("goal", "stage", "score"),
    [("accuracy", "first", 0.95), ("balanced", "second", 0.8722), ("worst-group", "third", 0.8)],
)
def test_each_goal_picks_its_own_stage(goal, stage, score):
    choice = choose(THREE, TRAINING, goal)
    assert (choice["stage"], choice["rule"]) == (stage, "highest")
    assert choice["scores"][stage] == pytest.approx(score, abs=1e-4)


def test_a_tie_goes_to_the_earlier_stage():
    tied = stages(first=[[300, 30], [30, 300]], second=[[300, 30], [30, 300]])
    assert choose(tied, TRAINING, "balanced")["stage"] == "first"


def test_with_few_rows_against_the_shortcut_the_last_stage_that_did_not_break_is_taken():
    few = stages(
        torch.tensor([[36, 4], [4, 36]]),
        first=[[36, 3], [3, 36]],
        second=[[34, 2], [3, 34]],
        third=[[20, 2], [2, 20]],
    )
    choice = choose(few, TRAINING, "balanced")
    assert (choice["stage"], choice["rule"], choice["rows"]) == ("second", "last-sound", 8)


def test_without_validation_data_or_bias_labels_the_last_stage_is_taken():
    empty = {name: 0 * own for name, own in THREE.items()}
    assert choose(empty, TRAINING, "accuracy")["stage"] == "third"
    assert choose(THREE, None, "balanced")["rule"] == "no-bias-labels"
    assert choose(THREE, None, "accuracy")["stage"] == "first"


EDGES = torch.tensor([-1.0, 0, 1, 2])
HISTOGRAM = [[10, 35, 15, 30, 10], [0, 1, 3, 1, 15]]  # of 100 negative rows, and 20 positive


def test_the_goals_draw_different_lines():
    counts = torch.tensor([[[10, 45, 20, 20, 5], [0, 0, 6, 8, 6]]])
    goals = "balanced", "worst-group", "accuracy"
    assert [-float(fit_offsets(EDGES, counts, goal)) for goal in goals] == [0, 1, 2]


def test_a_value_with_few_rows_gets_the_common_line():
    counts = torch.tensor([HISTOGRAM, [[5, 0, 0, 0, 0], [0, 2, 0, 0, 0]]])
    assert fit_offsets(EDGES, counts, "accuracy").tolist() == [-2, -2]
