"""Scoring a finished model, in counts. Predictions never travel."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import FiniteFloat
from torch import Tensor

from bise_pruning.graph.structure import Plan
from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Schema
from fl_debias.protocol.requests import BadReply, Question, Request, Sizes
from fl_debias.protocol.sums import WHOLE, WIDE, Counts, Sum, zeros
from fl_debias.scores.binary import CALIBRATION_BINS

SPREAD_STEPS = 1 << 20  # of an accuracy


@dataclass(frozen=True)
class ScoreSums(Sum):
    # Hits, and then rows:
    personal: Counts  # of the clients' own models
    late: Counts  # the same, of late clients alone
    floor: Counts  # of always answering the client's commonest label

    spread: Counts  # of own models' accuracies: how many, their sum, and that of their squares
    repeats: Counts  # for each test row, those that share its data.group, itself included
    missed: Counts  # [own and shared model, two classes]: clients where it fails that class

    # Of the shared model, by group. They stay zero where there is none.
    test: Counts
    validation: Counts
    predicted: Counts  # test rows by predicted label and bias
    disagreements: Annotated[Tensors, WHOLE]  # with each earlier stage

    def tables(self, has_shared_model: bool) -> Tensors:
        """By name, as a run folder stores them."""
        absent = () if has_shared_model else ("test", "validation", "predicted")
        return {name: table for name, (table, _) in self.parts().items() if name not in absent}


@dataclass(frozen=True)
class Score(Request[ScoreSums]):
    """Unless the stage is a baseline, each client also makes and keeps its own model."""

    category = "evaluate"
    incidental = ("earlier",)  # or one model could be summed over two groups of clients

    stage: str
    plan: Plan
    model: Tensors
    counts: Tensor  # by which a client balances the bias when it calibrates
    versions: dict[str, int]
    late: list[str]
    earlier: dict[str, list[str]]  # the stages to compare with, and the clients that missed each

    def layout(self, schema: Schema) -> ScoreSums:
        groups, pair = zeros(2, *schema.group_shape), zeros(2)
        earlier = dict.fromkeys(self.earlier, zeros(3, *schema.group_shape))
        own = pair, pair, pair, zeros(3), zeros(), zeros(2, 2)
        return ScoreSums(*own, groups, groups, groups[0], earlier)

    def check(self, sums: ScoreSums, sizes: Sizes) -> None:
        require_hits(sums.personal, sizes.test)
        require_hits(sums.floor, sizes.test)
        require_hits(sums.test, sizes.test, may_be_empty=True)
        require_hits(sums.validation, sizes.validation, may_be_empty=True)
        if sums.repeats < sizes.test or any((t < 0).any() for t in sums.tables(True).values()):
            raise BadReply("its counts are impossible.")


@dataclass(frozen=True)
class HistogramSums(Sum):
    """Over sets of rows: all of them, and then those of each value of each bias."""

    scores: Counts  # [sets, 2, bins]
    chances: Annotated[Tensor, WIDE]  # [sets, 3, bins], for calibration


@dataclass(frozen=True)
class CountTestScores(Request[HistogramSums]):
    """For two classes: where the scores fell, of the shared model last scored as this stage."""

    category = "evaluate"

    stage: str
    digest: str  # of that model, so that a secure sum for a new one is a new sum
    edges: Tensor

    def layout(self, schema: Schema) -> HistogramSums:
        sets = 1 + sum(schema.group_shape[1:])
        return HistogramSums(zeros(sets, 2, len(self.edges) + 1), zeros(sets, 3, CALIBRATION_BINS))

    def check(self, sums: HistogramSums, sizes: Sizes) -> None:
        if sums.scores[0].sum() != sizes.test or min(sums.scores.min(), sums.chances.min()) < 0:
            raise BadReply(f"its counts are impossible for {sizes.test} samples.")


@dataclass(frozen=True)
class Receipt:
    pass


@dataclass(frozen=True)
class Choose(Question[Receipt]):
    """Tell real sites which stage their own run folders are to use by default."""

    answer_type = Receipt
    category = "evaluate"
    is_safe = is_free = True

    stage: str

    def check(self, answer: Receipt) -> None:
        """It holds nothing."""


@dataclass(frozen=True)
class TwoClasses:
    """One model at one client."""

    negative: tuple[int, int]
    positive: tuple[int, int]
    auc: FiniteFloat | None
    predicted_rate: FiniteFloat | None
    observed_rate: FiniteFloat | None
    calibration_error: FiniteFloat | None


@dataclass(frozen=True)
class Figures:
    """Test hits and rows."""

    personal: tuple[int, int]
    test: tuple[int, int]
    two_classes: dict[str, TwoClasses]  # under those two names, where the label has two classes


@dataclass(frozen=True)
class OwnFigures(Question[Figures]):
    """How the model that was last scored as this stage did on one client."""

    answer_type = Figures
    category = "evaluate"

    stage: str

    def check(self, answer: Figures) -> None:
        pairs = [answer.personal, answer.test]
        pairs += [p for own in answer.two_classes.values() for p in (own.negative, own.positive)]
        is_possible = all(0 <= hits <= rows for hits, rows in pairs)
        if not is_possible or answer.two_classes.keys() - {"personal", "test"}:
            raise BadReply("its counts are impossible.")


def require_hits(table: Tensor, rows: int, may_be_empty: bool = False) -> None:
    hits, totals = table
    if totals.dim():  # by group, where a row counts once for each of its known labels
        is_whole = totals.max() <= rows and totals.sum() <= rows * max(1, len(totals) // 2)
    else:
        is_whole = totals == rows
    if not is_whole or (hits < 0).any() or (hits > totals).any():
        raise BadReply(f"its counts are impossible for {rows} samples.")
