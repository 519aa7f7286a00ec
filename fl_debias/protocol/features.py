"""Have the clients compute a frozen backbone's features, a part at a time."""

from dataclasses import dataclass

from fl_debias.protocol.requests import Question


@dataclass(frozen=True)
class Computed:
    pass


@dataclass(frozen=True)
class ComputeFeatures(Question[Computed]):
    """Only that it has run more of its rows through the pretrained model; the features stay."""

    answer_type = Computed
    is_safe = is_free = True

    share: float  # of the rows that still lack theirs

    def check(self, answer: Computed) -> None:
        """It holds nothing."""
