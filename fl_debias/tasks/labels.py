"""Several yes-or-no labels for each row, of which any may be unknown."""

from bise_pruning.samples.targets import Labels
from fl_debias.tasks.base import Task


class LabelsTask(Task, Labels):
    reads = "flags"

    @property
    def code_names(self) -> list[str]:
        return [f"{name}: {answer}" for name in self.names for answer in ("no", "yes")]
