"""Start-up: the clients describe their data, and count it once the schema is agreed."""

from dataclasses import dataclass

from fl_debias.base.storage import Json
from fl_debias.data.dataset import Schema
from fl_debias.protocol.requests import BadReply, Question, Request, Sizes
from fl_debias.protocol.sums import Counts, Sum, zeros


@dataclass(frozen=True)
class Description:
    name: str
    data: Json


@dataclass(frozen=True)
class Describe(Question[Description]):
    """Names are not yet known, so simulated clients are addressed by their position."""

    answer_type = Description
    is_safe = is_free = True  # in such runs a description holds names, and no statistics

    def check(self, answer: Description) -> None:
        match answer.data:
            case {
                "labels": [*labels],
                "biases": dict(),
                "inputs": {"kind": str()},
                "sizes": [int(train), int(validation), int(test)],
            } if min(train, validation, test) >= 0 < train + test and all(
                isinstance(n, str) for n in labels
            ):
                return
        raise BadReply("its description of its data is impossible.")


@dataclass(frozen=True)
class GroupSums(Sum):
    train: Counts  # rows by label and bias


@dataclass(frozen=True)
class CountGroups(Request[GroupSums]):
    category = "query"

    def layout(self, schema: Schema) -> GroupSums:
        return GroupSums(zeros(*schema.group_shape))

    def check(self, sums: GroupSums, sizes: Sizes) -> None:
        if sums.train.sum() != sizes.train or (sums.train < 0).any():
            raise BadReply("its group counts are impossible.")
