"""The histograms from which the server fits a model's calibration, its rule and any offsets."""

import math
from dataclasses import dataclass

from torch import Tensor

from bise_pruning.graph.structure import Plan
from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Schema
from fl_debias.protocol.releases import Release
from fl_debias.protocol.requests import Sizes
from fl_debias.protocol.scoring import require_histogram
from fl_debias.protocol.sums import zeros


@dataclass(frozen=True, kw_only=True)
class CountTrainingScores(Release):
    """A histogram of a model's scores by label, on training and validation rows.

    With noise it is of the training rows alone, and divided by the root of the number of questions.
    """

    category = "evaluate"
    whole = ("train", "validation")

    plan: Plan
    model: Tensors
    edges: Tensor
    by_bias: bool  # for each combination of bias values
    with_training: bool = True

    def parts(self, schema: Schema) -> Tensors:
        values = math.prod(schema.group_shape[1:]) if self.by_bias else 1
        counts = zeros(values, len(schema.task.questions), 2, len(self.edges) + 1)
        return dict.fromkeys(self.whole[: 1 if self.noise else 2], counts)

    def check_exact(self, parts: Tensors, sizes: Sizes) -> None:
        require_histogram(parts["train"], sizes.train)
        require_histogram(parts["validation"], sizes.validation)
