"""Several yes-or-no labels for each row, of which any may be unknown."""

from torch import Tensor

from bise_pruning.samples.targets import UNKNOWN, Labels
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors
from fl_debias.tasks.base import OF_RISKS, Task, mean, over_groups, yes_or_no


class LabelsTask(Task, Labels):
    reads = "flags"
    measures = Task.measures | OF_RISKS

    @property
    def code_names(self) -> list[str]:
        return [f"{name}: {answer}" for name in self.names for answer in ("no", "yes")]

    @property
    def purpose(self) -> str:
        return f"yes or no for each of {', '.join(self.names)}"

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs > 0

    def figures(self, sums: Tensors) -> Json:
        """Each label's, and their means."""
        tables = zip(self.tables(sums["hits"]), self.tables(sums["rows"]), strict=True)
        each = [
            dict(zip(Task.measures, over_groups(*own), strict=True))
            | yes_or_no(*own)
            | {"rows": int(own[1].sum())}
            for own in tables
        ]
        means = {key: mean(own[key] for own in each) for key in self.measures if key in each[0]}
        return means | {"by_label": dict(zip(self.names, each, strict=True))}

    @property
    def questions(self) -> list[str]:
        return self.names

    @property
    def is_yes_or_no(self) -> bool:
        return True

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs

    def truths(self, labels: Tensor) -> Tensor:
        return labels.nan_to_num(UNKNOWN).long()

    def by_question(self, counts: Tensor) -> Tensor:
        return counts.unflatten(0, (-1, 2))
