"""A number for each row. Models learn it in standard units, and bands of it are its groups."""

import itertools
from typing import ClassVar

from torch import Tensor

from bise_pruning.samples.targets import Number
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors
from fl_debias.tasks.base import Measure, Task, over_groups


class NumberTask(Task, Number):
    reads = "numbers"
    # Of the error, and of the label. The last is the square of what a row gains over the mean.
    bounds: ClassVar = {"error": 3, "size": 3, "square": 6, "label": 3, "spread": 6, "gain": 36}
    measures: ClassVar = {
        "mae": Measure("mean absolute error", "{:,.4g}"),
        "balanced_mae": Measure("balanced error", "{:,.4g}"),
        "worst_group_mae": Measure("worst-group error", "{:,.4g}"),
        "r2": Measure("R²", "{:.3f}"),
        "mean_error": Measure("mean signed error", "{:+,.3g}"),
    }
    goals: ClassVar = {
        "balanced": "balanced_mae",
        "worst-group": "worst_group_mae",
        "accuracy": "mae",
    }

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

    @property
    def purpose(self) -> str:
        return f"the number {self.names[0]}"

    def encode(self, values: Tensor) -> Tensor:
        return ((values[:, 0].double() - self.mean) / self.deviation).float()

    def values(self, outputs: Tensor) -> Tensor:
        return outputs * self.deviation + self.mean

    def answers(self, outputs: Tensor) -> Tensor:
        return self.values(outputs)[:, 0]

    def statistics(self, outputs: Tensor, labels: Tensor) -> Tensors:
        errors = outputs.double() - (labels := labels[:, None].double())
        terms = errors, errors.abs(), errors**2, labels, labels**2, (labels**2 - errors**2) ** 2
        return dict(zip(self.bounds, terms, strict=True))

    def figures(self, sums: Tensors) -> Json:
        if not (rows := int(sums["rows"].sum())):
            return dict.fromkeys(self.measures)
        total = {name: float(own.sum()) for name, own in sums.items()}
        spread = total["spread"] - total["label"] ** 2 / rows
        merits = over_groups(self.summed_merits(sums)[0], sums["rows"])
        return {k: self.from_merit(m or 0) for k, m in zip(self.measures, merits, strict=False)} | {
            "r2": 1 - max(0, total["square"]) / spread if spread > 1e-9 else None,
            "mean_error": self.deviation * total["error"] / rows,
        }

    def merits(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return -(outputs - labels[:, None]).abs()

    def summed_merits(self, sums: Tensors) -> tuple[Tensor, Tensor]:
        return -sums["size"].clamp(min=0), sums["square"].clamp(min=0)

    def from_merit(self, merit: float) -> float:
        return -merit * float(self.deviation)

    def lead(self, sums: Tensors, noise: float) -> tuple[float, float]:
        total = {name: float(own.sum()) for name, own in sums.items()}
        spread = total["spread"] - total["label"] ** 2 / max(1, total["rows"])
        # Two sums of squares, whose noise is 1.6 times a count's for each unit of their bound.
        noises = 2 * (1.6 * self.bounds["square"] * noise) ** 2 * int(sums["rows"].count_nonzero())
        return spread - total["square"], (4 * total["rows"] if noise else total["gain"]) + noises

    def explained(self, sums: Tensors) -> Json:
        rows, labels = sums["rows"].sum(0).clamp(min=1), sums["label"].sum(0)
        common = labels.sum() ** 2 / sums["rows"].sum()
        spread = float(sums["spread"].sum() - common)
        return {"r2": float((labels**2 / rows).sum() - common) / spread} if spread > 1e-9 else {}
