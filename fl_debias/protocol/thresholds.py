"""The histograms from which the server fits a decision offset for each bias value."""

import math
from dataclasses import dataclass

from torch import Tensor

from bise_pruning.graph.structure import Plan
from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Schema
from fl_debias.protocol.requests import BadReply, Request, Sizes
from fl_debias.protocol.sums import Counts, Sum, zeros


@dataclass(frozen=True)
class ScoreCounts(Sum):
    scores: Counts  # [combinations of bias values, 2, bins]


@dataclass(frozen=True)
class CountTrainingScores(Request[ScoreCounts]):
    """Where a model's scores fall, on training and validation rows."""

    category = "evaluate"

    plan: Plan
    model: Tensors
    edges: Tensor

    def layout(self, schema: Schema) -> ScoreCounts:
        return ScoreCounts(zeros(math.prod(schema.group_shape[1:]), 2, len(self.edges) + 1))

    def check(self, sums: ScoreCounts, sizes: Sizes) -> None:
        rows = sizes.train + sizes.validation
        if sums.scores.sum() != rows or sums.scores.min() < 0:
            raise BadReply(f"its counts are impossible for {rows} samples.")
