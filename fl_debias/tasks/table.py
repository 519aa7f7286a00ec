"""Every kind of target, by its name in `data.task`."""

from fl_debias.tasks.base import Task
from fl_debias.tasks.classes import ClassesTask
from fl_debias.tasks.labels import LabelsTask
from fl_debias.tasks.number import NumberTask

TASKS: dict[str, type[Task]] = {
    "classes": ClassesTask,
    "labels": LabelsTask,
    "number": NumberTask,
}
