"""Stand-in bias labels: the predictions of a model that has learnt little but the shortcut."""

from dataclasses import dataclass

from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Schema
from fl_debias.protocol.averaging import ModelSums
from fl_debias.protocol.requests import BadReply, Request, Sizes, require_share
from fl_debias.protocol.sums import Counts, Sum, zeros


@dataclass(frozen=True)
class TrainIdentifier(Request[ModelSums]):
    """The change of a model in one plain pass over the training rows."""

    round: int
    model: Tensors
    rows: int  # of all the clients asked

    def layout(self, schema: Schema) -> ModelSums:
        return ModelSums(self.model)

    def check(self, sums: ModelSums, sizes: Sizes) -> None:
        require_share(sums.share)


@dataclass(frozen=True)
class GroupSums(Sum):
    train: Counts  # rows by label and by what stands in for the bias


class CountStandIns(Request[GroupSums]):
    """The client keeps something in place of bias labels, and counts it."""

    category = "query"

    def check(self, sums: GroupSums, sizes: Sizes) -> None:
        if sums.train.min() < 0 or sums.train.max() > sizes.train:
            raise BadReply("its group counts are impossible.")


@dataclass(frozen=True)
class InferBias(CountStandIns):
    """The training rows by label and by a briefly trained model's answer."""

    model: Tensors

    def layout(self, schema: Schema) -> GroupSums:
        return GroupSums(zeros(*schema.group_shape[:1] * 2))
