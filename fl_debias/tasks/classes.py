"""One class for each row."""

from bise_pruning.samples.targets import Classes
from fl_debias.tasks.base import Task


class ClassesTask(Task, Classes):
    reads = "names"
