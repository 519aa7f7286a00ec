"""Scoring a finished model, in sums. Predictions never travel."""

import math
from dataclasses import dataclass

from pydantic import FiniteFloat
from torch import Tensor

from bise_pruning.graph.structure import Plan
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Schema
from fl_debias.protocol.releases import Release
from fl_debias.protocol.requests import BadReply, Question, Sizes
from fl_debias.protocol.sums import zeros
from fl_debias.scores.binary import CALIBRATION_BINS
from fl_debias.scores.choice import TERMS
from fl_debias.scores.counts import audited, ranked
from fl_debias.scores.risks import Rule

SPREAD_STEPS = 1 << 20  # of an accuracy
SHARED, OWN = ("test", "validation", "audited"), ("own", "alone")  # the scopes of a `Score`
_MOST_CONFUSED = 100
_FOR_AUDITS, _FOR_STATISTICS = 0.3, 0.7  # shares of what a noised `Score` costs


@dataclass(frozen=True, kw_only=True)
class Score(Release):
    """How many of a model's answers were right, by group. Each client also keeps its own model.

    SCOPE               right and wrong answers by group. A result holds the right ones, and all.
                        Of the shared model: "test", "validation", and "audited" (test rows, by
                        each audit and pair in turn). By code alone: "own", and "alone"
    predicted/SCOPE     the rows by answer
    sums/SCOPE          the task's statistics
    chances/SCOPE       for the calibration of own models
    confusion           test rows by class and answer
    personal, late      hits and rows of own models: of all clients, and of late ones
    floor               the same, of always giving the client's commonest label
    spread              of own models' accuracies: how many, their sum, and that of their squares
    repeats             for each test row, those that share its data.group, itself included
    missed              [own and shared model, codes]: clients where it fails that answer
    disagreements/STAGE with an earlier stage, on test rows
    evidence/STAGE      against an earlier stage, on validation rows

    With noise there is only what one record's answers decide, and each part is in its `unit`.
    """

    category = "evaluate"
    reads = ("validation", "test")
    incidental = ("earlier",)  # or one model could be summed over two groups of clients
    whole = (
        *(*SHARED, *OWN, "predicted", "confusion", "personal", "late", "floor"),
        *("spread", "repeats", "missed"),
    )

    stage: str
    plan: Plan
    model: Tensors
    decision: Json
    own_rule: Rule
    freedom: Tensor  # a linear head's effective weights for each yes-or-no question, or none
    counts: Tensor  # the groups that BISE balances
    versions: dict[str, int]
    late: list[str]
    earlier: list[str]  # the stages to compare with
    weighs: tuple[int, ...] | None  # the groups of the evidence, if any is wanted

    def parts(self, schema: Schema) -> Tensors:
        task, groups = schema.task, schema.group_shape
        shapes = dict.fromkeys(("test", "validation"), groups)
        if cells := sum(map(math.prod, audited(schema).values())):
            shapes["audited"] = groups[0], cells
        shapes |= {} if self.noise else dict.fromkeys(OWN, groups[:1])
        parts = {scope: zeros(2, *shape) for scope, shape in shapes.items()}
        if task.bounds:
            parts |= {f"sums/{k}": zeros(len(task.bounds), *own) for k, own in shapes.items()}
        if self.noise:
            return parts
        parts |= {f"predicted/{k}": zeros(*own) for k, own in shapes.items() if k != "validation"}
        parts |= {f"chances/{k}": zeros(len(task.questions), 3, CALIBRATION_BINS) for k in OWN}
        parts |= dict.fromkeys(("personal", "late", "floor"), zeros(2))
        parts |= {"spread": zeros(3), "repeats": zeros(), "missed": zeros(2, groups[0])}
        if task.questions and not task.is_yes_or_no and groups[0] <= _MOST_CONFUSED:
            parts["confusion"] = zeros(groups[0], groups[0])
        for name in self.earlier:
            parts[f"disagreements/{name}"] = zeros(3, *groups)
            if self.weighs is not None:
                parts[f"evidence/{name}"] = zeros(TERMS, *self.weighs)
        return parts

    def unit(self, schema: Schema, part: str) -> Tensor:
        """In these, one record moves all the parts together by a length of at most 1."""
        task, slices = schema.task, len(audited(schema))
        share = _FOR_AUDITS / slices if "audited" in part else 1 - _FOR_AUDITS * bool(slices)
        if is_statistic := part.startswith("sums/"):
            share *= _FOR_STATISTICS / len(task.bounds)
        else:
            share *= 1 - _FOR_STATISTICS * bool(task.bounds)
        answers = len(task.tables(zeros(*schema.group_shape)))
        sizes = zeros().double().new_tensor([*task.bounds.values()] if is_statistic else [1])
        axes = 2 if "audited" in part else len(schema.group_shape)
        return (sizes * math.sqrt(answers / share)).view(-1, *[1] * axes)

    def check_exact(self, parts: Tensors, sizes: Sizes) -> None:
        require_hits(parts["floor"], sizes.test)
        require_hits(parts["personal"], sizes.test)
        require_hits(parts["test"].cumsum(0), sizes.test)
        require_hits(parts["validation"].cumsum(0), sizes.validation)
        is_negative = any((own < 0).any() for own in self.exact(parts).counts.values())
        if is_negative or parts["repeats"] < sizes.test:
            raise BadReply("its counts are impossible.")


@dataclass(frozen=True, kw_only=True)
class CountTestScores(Release):
    """A histogram of the risks that a model gave the test rows, for its AUC and calibration.

    Its sets are all the rows, and without noise also those of each value of a ranked attribute.
    """

    category = "evaluate"
    reads = ("test",)
    whole = ("rows",)

    stage: str
    digest: str  # of the model last scored as that stage, so that a new one makes a new sum
    edges: Tensor

    def parts(self, schema: Schema) -> Tensors:
        sets = 1 + (not self.noise) * sum(map(len, ranked(schema).values()))
        shape = sets, len(schema.task.questions)
        chances = {} if self.noise else {"chances": zeros(*shape, 3, CALIBRATION_BINS)}
        return {"rows": zeros(*shape, 2, len(self.edges) + 1)} | chances

    def check_exact(self, parts: Tensors, sizes: Sizes) -> None:
        require_histogram(parts["rows"][:1], sizes.test)
        if min(own.min() for own in parts.values()) < 0:
            raise BadReply("its counts are impossible.")


@dataclass(frozen=True)
class Receipt:
    pass


@dataclass(frozen=True)
class Choose(Question[Receipt]):
    """Nothing: the site is told which stage its own run folder is to use by default."""

    answer_type = Receipt
    category = "evaluate"
    is_safe = is_free = True

    stage: str

    def check(self, answer: Receipt) -> None:
        """It holds nothing."""


@dataclass(frozen=True)
class Figures:
    """Of one client's test rows. Its models are "shared", "own" and "alone"."""

    personal: tuple[int, int]  # hits and rows
    test: tuple[int, int]
    models: dict[str, dict[str, FiniteFloat | None]]  # the task's figures
    # Where there are few codes: each model's hits and rows by code, and the training rows.
    by_code: dict[str, tuple[list[int], list[int]]]
    training: list[int]


@dataclass(frozen=True)
class OwnFigures(Question[Figures]):
    """How a model did on this site's test rows, and how many rows of each label the site has."""

    answer_type = Figures
    category = "evaluate"

    stage: str
    codes: int

    def check(self, answer: Figures) -> None:
        lists = [answer.training, *(own for both in answer.by_code.values() for own in both)]
        pairs = [answer.personal, answer.test, *((0, rows) for rows in answer.training)]
        pairs += [pair for both in answer.by_code.values() for pair in zip(*both, strict=False)]
        is_possible = all(0 <= hits <= rows for hits, rows in pairs)
        is_known = {*answer.models, *answer.by_code} <= {"shared", *OWN}
        if not (is_possible and is_known and set(map(len, lists)) in ({0}, {self.codes})):
            raise BadReply("its counts are impossible.")


def require_hits(table: Tensor, rows: int) -> None:
    """Of all the rows; or by group, where a row counts once for each label that it has."""
    hits, totals = table
    most = rows * max(1, len(totals) // 2) if totals.dim() else rows
    is_whole = totals.max() <= rows and totals.sum() <= most if totals.dim() else totals == rows
    if not is_whole or (hits < 0).any() or (hits > totals).any():
        raise BadReply(f"its counts are impossible for {rows} samples.")


def require_histogram(counts: Tensor, rows: int) -> None:
    """[sets, questions, 2, bins], where a row is in one set."""
    if counts.min() < 0 or counts.sum((0, 2, 3)).max() > rows:
        raise BadReply(f"its counts are impossible for {rows} samples.")
