"""A round of fine-tuning, or of a baseline that retrains."""

from dataclasses import dataclass

from torch import Tensor

from bise_pruning.graph.structure import Plan
from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Schema
from fl_debias.protocol.averaging import ModelSums
from fl_debias.protocol.requests import BadReply, Request, Sizes, require_share
from fl_debias.protocol.sums import Counts, Sum, zeros


@dataclass(frozen=True)
class Finetune(Request[ModelSums]):
    """The change of the model in some steps on balanced batches of the training rows."""

    stage: str
    round: int
    plan: Plan
    trained: Tensors
    fixed: Tensors
    counts: Tensor  # of all the clients; each works out its own weight from these
    emphasis: Tensor  # a factor on each group's weight

    def layout(self, schema: Schema) -> ModelSums:
        return ModelSums(self.trained)

    def check(self, sums: ModelSums, sizes: Sizes) -> None:
        require_share(sums.share)


@dataclass(frozen=True)
class GroupHits(Sum):
    table: Counts  # by group: the right answers, and then the rows asked


@dataclass(frozen=True)
class CountHits(Request[GroupHits]):
    """How the averaged model does on each group's training rows, for the goal `worst-group`."""

    stage: str
    round: int
    plan: Plan
    model: Tensors
    counts: Tensor

    def layout(self, schema: Schema) -> GroupHits:
        return GroupHits(zeros(2, *self.counts.shape))

    def check(self, sums: GroupHits, sizes: Sizes) -> None:
        hits, asked = sums.table
        is_ordered = ((hits >= 0) & (hits <= asked) & (asked <= self.counts)).all()
        if not is_ordered or asked.max() > sizes.train:
            raise BadReply(f"its counts are impossible for {sizes.train} samples.")
