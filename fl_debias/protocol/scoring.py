"""Scoring a finished model, in counts. Predictions never travel."""

from dataclasses import dataclass

from torch import Tensor

from bise_pruning.structure import Plan
from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Schema
from fl_debias.protocol.requests import BadReply, Question, Request, Sizes
from fl_debias.protocol.sums import Counts, Sum, zeros


@dataclass(frozen=True)
class ScoreSums(Sum):
    """Each table holds hits and then rows, but for `predicted`."""

    personal: Counts  # of the clients' own models
    floor: Counts  # of always answering the client's commonest label
    # Of the shared model, by group. They stay zero where there is none.
    test: Counts
    validation: Counts
    predicted: Counts  # test rows by predicted label and bias

    def tables(self, has_shared_model: bool) -> Tensors:
        """By name, as a run folder stores them."""
        own = {"personal": self.personal, "floor": self.floor}
        return dict(vars(self)) if has_shared_model else own


@dataclass(frozen=True)
class Score(Request[ScoreSums]):
    """Unless the stage is a baseline, each client also makes and keeps its own model."""

    category = "evaluate"

    stage: str
    plan: Plan
    model: Tensors
    counts: Tensor  # by which a client balances the bias when it calibrates
    versions: dict[str, int]
    late: list[str]

    def layout(self, schema: Schema) -> ScoreSums:
        groups = zeros(2, *schema.group_shape)
        return ScoreSums(zeros(2), zeros(2), groups, groups, groups[0])

    def check(self, sums: ScoreSums, sizes: Sizes) -> None:
        require_hits(sums.personal, sizes.test)
        require_hits(sums.floor, sizes.test)
        require_hits(sums.test, sizes.test, may_be_empty=True)
        require_hits(sums.validation, sizes.validation, may_be_empty=True)
        require_hits(sums.predicted.expand(2, *sums.predicted.shape), int(sums.test[1].sum()))


@dataclass(frozen=True)
class Figures:
    """Test hits and rows."""

    personal: tuple[int, int]
    test: tuple[int, int]


@dataclass(frozen=True)
class OwnFigures(Question[Figures]):
    """How the model that was last scored as this stage did on one client."""

    answer_type = Figures
    category = "evaluate"

    stage: str

    def check(self, answer: Figures) -> None:
        if not all(0 <= hits <= rows for hits, rows in (answer.personal, answer.test)):
            raise BadReply("its counts are impossible.")


def require_hits(table: Tensor, rows: int, may_be_empty: bool = False) -> None:
    hits, totals = table
    is_whole = totals.sum() == rows or (may_be_empty and not totals.any())
    if not is_whole or (hits < 0).any() or (hits > totals).any():
        raise BadReply(f"its counts are impossible for {rows} samples.")
