"""A later stage must earn its place."""

import pytest
import torch

from bise_pruning.samples.weights import GroupWeights
from fl_debias.data.dataset import Schema
from fl_debias.scores.choice import choose, of_tables

TASK = Schema(["no", "yes"], {}, {}).task
WEIGHTS = GroupWeights.of_any(torch.tensor([[950, 50], [50, 950]])).table


def against(first, rows, goal="balanced", **later):
    """Hits and rows are of an aligned group and of a conflicting one."""

    def table(pair):
        return torch.tensor([pair, pair[::-1]])

    def sums(hits):
        return {"hits": table(hits), "rows": table(rows)}

    weights = torch.ones(()) if goal == "accuracy" else WEIGHTS
    return {
        name: of_tables(TASK, sums(first), sums(own), weights, (table(own) - table(first)).abs())
        for name, own in later.items()
    }


def never(name):
    raise AssertionError("no more evidence is needed")


@pytest.mark.parametrize(
    ("goal", "stage", "score"),
    [("accuracy", "first", 0.975), ("balanced", "second", 0.825), ("worst-group", "third", 0.8)],
)
def test_each_goal_picks_its_own_stage(goal, stage, score):
    evidence = against([3800, 100], [3800, 200], goal, second=[3610, 140], third=[3040, 160])
    choice = choose("first", evidence, TASK, goal, never)
    assert choice["stage"] == stage
    assert choice["scores"][stage] == pytest.approx(score)


def test_a_gain_that_may_be_chance_earns_nothing_where_there_is_no_shortcut():
    evidence = against([350, 15], [380, 20], later=[352, 16])
    assert choose("first", evidence, TASK, "balanced", None)["rule"] == "none-earned"


FEW = against([38, 1], [38, 2], pruned=[37, 1], tuned=[37, 1])


@pytest.mark.parametrize(("hits", "stage"), [([900, 40], "tuned"), ([900, 20], "first")])
def test_where_validation_is_too_small_cross_fitted_heads_decide(hits, stage):
    more = against([940, 20], [950, 50], tuned=hits, pruned=[900, 20])
    assert choose("first", FEW, TASK, "balanced", more.get)["stage"] == stage


def test_without_further_evidence_the_last_stage_that_did_not_break_is_taken():
    learnt_by_heart = against([950, 50], [950, 50], pruned=[950, 50])
    for more in ({}, learnt_by_heart):
        choice = choose("first", FEW, TASK, "balanced", more.get, broken=["tuned"])
        assert (choice["stage"], choice["rule"]) == ("pruned", "last-sound")


def test_a_stage_that_lost_its_ranking_needs_clear_evidence():
    slight = against([940, 20], [950, 50], tuned=[930, 22])
    evidence = against([38, 1], [38, 3], tuned=[36, 2])
    assert choose("first", evidence, TASK, "balanced", slight.get)["stage"] == "tuned"
    assert (
        choose("first", evidence, TASK, "balanced", slight.get, (), ["tuned"])["stage"] == "first"
    )


def test_a_stage_that_gives_up_its_ranking_for_the_toss_of_a_coin_earns_nothing():
    evidence = against([370, 4], [380, 40], tuned=[230, 20])
    assert choose("first", evidence, TASK, "worst-group", None)["stage"] == "tuned"
    assert choose("first", evidence, TASK, "worst-group", None, (), ["tuned"])["stage"] == "first"


def test_without_validation_data_the_last_stage_is_taken():
    empty = {name: 0 * own for name, own in FEW.items()}
    assert choose("first", empty, TASK, "accuracy", None)["stage"] == "tuned"
