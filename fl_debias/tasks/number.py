"""A number for each row. Models learn it in standard units, and bands of it are its groups."""

import itertools

from torch import Tensor

from bise_pruning.samples.targets import Number
from fl_debias.base.storage import Json
from fl_debias.tasks.base import Task


class NumberTask(Task, Number):
    reads = "numbers"

    def __init__(self, names: list[str], agreed: Json) -> None:
        """`agreed` has the mean, the deviation and the bands' edges, in the user's unit."""
        Task.__init__(self, names, agreed)
        self.mean, self.deviation = agreed["mean"], agreed["deviation"]
        Number.__init__(self, [(edge - self.mean) / self.deviation for edge in agreed["edges"]])

    @property
    def code_names(self) -> list[str]:
        if not (shown := [f"{edge:.6g}" for edge in self.agreed["edges"]]):
            return ["all"]
        between = (f"{low} to under {high}" for low, high in itertools.pairwise(shown))
        return [f"under {shown[0]}", *between, f"{shown[-1]} and over"]

    def encode(self, values: Tensor) -> Tensor:
        return ((values[:, 0].double() - self.mean) / self.deviation).float()
