"""Under an epsilon, one record moves all the sums that score a model by a length of at most 1."""

import pytest
import torch

from fl_debias.data.dataset import Schema
from fl_debias.protocol.scoring import Score
from fl_debias.scores.counts import audited, tally

NUMBER = {"kind": "number", "mean": 0, "deviation": 1, "edges": [0]}
FIELDS = {"stage": "", "plan": {}, "model": {}, "decision": {}, "own_rule": "model", "late": []}
NOISED = Score(
    **FIELDS,
    counts=torch.ones(2),
    freedom=torch.ones(0),
    versions={},
    earlier=[],
    weighs=None,
    noise=1,
)


@pytest.mark.parametrize("audits", [{}, {"age": ["young", "old"], "ward": ["a", "b", "c"]}])
@pytest.mark.parametrize(
    ("names", "target", "label"),
    [
        ("abc", {"kind": "classes"}, 1),
        ("abc", {"kind": "labels"}, [1.0, 0, 1]),
        ("a", NUMBER, 50.0),
    ],
)
def test_the_most_that_a_record_can_add_is_a_length_of_one(names, target, label, audits):
    schema = Schema(list(names), {"sex": ["F", "M"]}, {}, target, audits)
    outputs, labels, squares = torch.full((1, len(names)), -99.0), torch.tensor([label]), 0
    scopes = [("test", [2]), *(("audited", [shape[0]]) for shape in audited(schema).values())]
    for scope, shape in scopes:
        groups = [schema.group_shape[0], *shape]
        sums = tally(schema.task, outputs, labels, torch.zeros(1, 1).long(), groups, True)
        for prefix, own in sums.items():
            if (part := prefix + scope) in NOISED.parts(schema):
                squares += float((own / NOISED.unit(schema, part)).square().sum())
    assert squares == pytest.approx(1)
