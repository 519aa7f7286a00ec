"""A kind of target, as the clients have agreed on it."""

from typing import ClassVar

from torch import Tensor

from bise_pruning.samples.targets import Target
from fl_debias.base.storage import Json


class Task(Target):
    """Its loss, codes and hits are those of a `Target`, on labels that `encode` gave."""

    reads: ClassVar[str]  # what its columns hold: "names", "flags" or "numbers"

    def __init__(self, names: list[str], agreed: Json) -> None:
        """`names` are the classes, the labels, or the number's column."""
        self.names, self.agreed = names, agreed

    @property
    def outputs(self) -> int:
        return len(self.names)

    @property
    def code_names(self) -> list[str]:
        """Along the first axis of a table of groups."""
        return self.names

    def encode(self, values: Tensor) -> Tensor:
        """From [rows, columns] in the user's unit to the labels that a model is fitted to."""
        return values.float()
