"""Stand-in bias labels: the predictions of a model that has learnt little but the shortcut."""

from dataclasses import dataclass

from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Schema
from fl_debias.protocol.averaging import ModelSums
from fl_debias.protocol.requests import Request, Sizes, require_share
from fl_debias.protocol.startup import CountGroups, GroupSums
from fl_debias.protocol.sums import zeros


@dataclass(frozen=True)
class TrainIdentifier(Request[ModelSums]):
    round: int
    model: Tensors
    rows: int  # of all the clients asked

    def layout(self, schema: Schema) -> ModelSums:
        return ModelSums(self.model)

    def check(self, sums: ModelSums, sizes: Sizes) -> None:
        require_share(sums.share)


@dataclass(frozen=True)
class InferBias(CountGroups):
    """Keep the identifier's predictions as bias labels, and count them."""

    model: Tensors

    def layout(self, schema: Schema) -> GroupSums:
        return GroupSums(zeros(*schema.group_shape[:1] * 2))
