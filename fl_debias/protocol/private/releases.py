"""The releases of clipped training, which exist only under differential privacy."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor

from bise_pruning.graph.structure import Plan
from fl_debias.base.tensors import Tensors, prefixed
from fl_debias.data.dataset import Schema
from fl_debias.protocol.releases import Noised, Release
from fl_debias.protocol.search import Searching
from fl_debias.protocol.sums import zeros

LARGEST_LOSS = 5.0  # of one record, as it is reported


@dataclass(frozen=True, kw_only=True)
class _Sampled(Release):
    rate: Annotated[float, Field(gt=0, le=1)]
    # Each group's chance, as a share of the rate. All are accounted at the full rate.
    chances: Tensor

    @property
    def sampling(self) -> float:
        return self.rate


@dataclass(frozen=True, kw_only=True)
class NoisyFeatures(_Sampled):
    """For DBE: the sum of the features, and the rows. A client keeps its own noised reply."""

    gains: ClassVar = {"features": math.sqrt(0.9), "rows": math.sqrt(0.1)}

    round: int
    model: Tensors

    def parts(self, schema: Schema) -> Tensors:
        return {"features": zeros(self.model["head.weight"].shape[1]), "rows": zeros()}

    def gain(self, part: str) -> float:
        return self.gains[part]

    @classmethod
    def mean(cls, sums: Noised) -> Tensor:
        """No longer than any one record's, whatever the noise made of the rows."""
        total, rows = (sums.values[part] / gain for part, gain in cls.gains.items())
        return total / rows.maximum(total.norm())


@dataclass(frozen=True, kw_only=True)
class NoisyGradient(_Sampled):
    """One step of training or fine-tuning: each record's gradient, clipped and added."""

    stage: str
    step: int
    plan: Plan
    trained: Tensors
    fixed: Tensors
    offsets: Tensor  # [values of bias 1, ..., labels], added to the logits in the loss
    consensus: Tensor  # DBE's mean, or empty
    counts_hits: bool  # by group: the right answers, and the wrong ones

    def parts(self, schema: Schema) -> Tensors:
        hits = {"hits": zeros(2, *schema.group_shape)} if self.counts_hits else {}
        return prefixed("gradient", self.trained) | {"loss": zeros()} | hits

    def gain(self, part: str) -> float:
        shares = {"loss": 0.01, "hits": 0.25 * self.counts_hits}
        return math.sqrt(shares.get(part, 1 - sum(shares.values())))


@dataclass(frozen=True, kw_only=True)
class NoisyMaskGradient(Searching, _Sampled):
    """One step of the search. Mutual information ties a batch together, so it is taken apart.

    `slopes` are its derivatives by the joint table of each bias and its probe, from the tables that
    earlier steps released. With those as constants, each record has a gradient of its own.
    """

    slopes: Tensors  # by the bias's position; empty where gamma is 0

    def parts(self, schema: Schema) -> Tensors:
        probes = {k: v for k, v in self.masks.items() if k.startswith("probes.") and self.slopes}
        own = prefixed("probe", probes) | prefixed("joint", self.slopes)
        return {"gates": self.masks["logits"], "loss": zeros()} | own

    def gain(self, part: str) -> float:
        each = {"probe": 0.15, "joint": 0.05}
        if (kind := part.partition("/")[0]) in each:
            return math.sqrt(each[kind] / len(self.slopes))
        return math.sqrt(0.01 if part == "loss" else 0.99 - sum(each.values()) * bool(self.slopes))
