"""Start-up: a client tells the form of its data, and every figure behind that form is a sum."""

from dataclasses import dataclass, field

from torch import Tensor

from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Schema
from fl_debias.protocol.releases import Release
from fl_debias.protocol.requests import BadReply, Question, Sizes
from fl_debias.protocol.sums import zeros

LIMBS = 134  # of 32 bits: enough for any sum of squares of floats, so that none is rounded


@dataclass(frozen=True)
class Description:
    name: str
    data: Json


@dataclass(frozen=True)
class Describe(Question[Description]):
    """The number of rows, the columns' names, and the values that many people share.

    Names are not yet known, so simulated clients are addressed by their position.
    """

    answer_type = Description
    is_safe = is_free = True

    vouchers: dict[str, list[str]] = field(default_factory=dict)  # from each client's first answer

    def check(self, answer: Description) -> None:
        match answer.data:
            case {
                "labels": [*labels],
                "target": {"kind": str()},
                "biases": dict(),
                "audits": dict(),
                "candidates": dict(),
                "held": dict(),
                "inputs": {"kind": str()},
                "sizes": [int(train), int(validation), int(test)],
            } if min(train, validation, test) >= 0 < train + test and all(
                isinstance(n, str) for n in labels
            ):
                return
        raise BadReply("its description of its data is impossible.")


@dataclass(frozen=True, kw_only=True)
class Measure(Release):
    """How many rows hold each agreed category, and each number's count, sum and sum of squares."""

    category = "query"
    whole = ("rows", "counts", "moments", "unnamed")

    counted: dict[str, list[str]]  # by column
    measured: list[str]
    attributes: list[str]  # whose rows without an agreed value are counted

    def parts(self, schema: Schema) -> Tensors:
        return {
            "rows": zeros(),
            "counts": zeros(sum(map(len, self.counted.values()))),
            "moments": zeros(len(self.measured), 3, LIMBS),
            "unnamed": zeros(len(self.attributes)),
        }

    def gain(self, part: str) -> float:
        return 0.0  # nothing bounds a record's numbers, so a reply with noise is noise alone

    def check_exact(self, parts: Tensors, sizes: Sizes) -> None:
        if ((parts["counts"] < 0) | (parts["counts"] > sizes.train)).any():
            raise BadReply("its counts of categories or words are impossible.")


@dataclass(frozen=True, kw_only=True)
class Histograms(Release):
    """A histogram of each column of numbers. A bin includes its lower edge."""

    category = "query"

    columns: list[str]
    edges: Tensor  # [columns, bins - 1]

    def parts(self, schema: Schema) -> Tensors:
        return {"rows": zeros(len(self.edges), self.edges.shape[1] + 1)}

    def gain(self, part: str) -> float:
        return len(self.edges) ** -0.5


@dataclass(frozen=True)
class Findings:
    sizes: Sizes  # of the rows that it uses
    notes: int
    factors: dict[str, int]  # by column: 1 if its numbers are a multiple of the others', else -1


@dataclass(frozen=True)
class Compare(Question[Findings]):
    """Which columns seem to be in other units than elsewhere, and the number of rows and notes."""

    answer_type = Findings
    is_safe = is_free = True

    columns: list[str]
    edges: Tensor
    rows: Tensor  # the histograms of all the clients together

    def check(self, answer: Findings) -> None:
        if min(answer.sizes) < 0 or not answer.factors.keys() <= set(self.columns):
            raise BadReply("its findings are impossible.")


@dataclass(frozen=True, kw_only=True)
class CountGroups(Release):
    """The number of training rows by label and bias."""

    category = "query"
    whole = ("rows",)

    answers: int  # that a row has at most

    def parts(self, schema: Schema) -> Tensors:
        return {"rows": zeros(*schema.group_shape)}

    def gain(self, part: str) -> float:
        return self.answers**-0.5

    def check_exact(self, parts: Tensors, sizes: Sizes) -> None:
        if parts["rows"].sum() > self.answers * sizes.train or (parts["rows"] < 0).any():
            raise BadReply("its group counts are impossible.")
