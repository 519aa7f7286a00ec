"""More evidence than the validation rows hold, from the training rows.

A least-squares head is fitted on the global model's features, and one that balances the groups on
a later stage's. Each row is then predicted as if it had been left out, which takes no second fit.
Models with few features for their rows can hardly have overfitted, and are tried as they are.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from bise_pruning.graph.structure import Plan
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Schema
from fl_debias.protocol.releases import Release
from fl_debias.protocol.sums import zeros
from fl_debias.scores.choice import TERMS

MODELS = "first", "later"
_MOST_PRODUCTS = 1 << 20


@dataclass(frozen=True, kw_only=True)
class _TwoModels(Release):
    category = "evaluate"

    first: Tensors
    later: Tensors
    plan: Plan  # of the later one
    features: dict[str, int]  # how many each has
    counts: Tensor  # the groups that BISE balances

    def size(self, schema: Schema, model: str) -> tuple[int, int]:
        """A head for each answer, on so many features and a constant. More are projected."""
        answers = len(schema.task.tables(self.counts))
        return answers, 1 + min(self.features[model], math.isqrt(_MOST_PRODUCTS // answers))


@dataclass(frozen=True, kw_only=True)
class FeatureMoments(_TwoModels):
    """Sums of products of two models' features, with each other and with the labels."""

    def parts(self, schema: Schema) -> Tensors:
        parts = {}
        for model in MODELS:
            answers, size = self.size(schema, model)
            parts[f"{model}/products"] = zeros(answers, size * (size + 1) // 2)
            parts[f"{model}/targets"] = zeros(answers, size, schema.task.outputs // answers)
            parts[f"{model}/squared weights"] = zeros(answers)
        return parts


@dataclass(frozen=True, kw_only=True)
class LeaveOneOut(_TwoModels):
    """How often two models are right on the training rows, by group."""

    heads: Tensors  # by model; with none, the models themselves are tried under their decisions
    inverses: Tensors
    decisions: dict[str, Json]
    weighs: tuple[int, ...]

    def parts(self, schema: Schema) -> Tensors:
        return {"evidence": zeros(TERMS, *self.weighs)}
