"""A run learns a number in standard units. A user's model answers in the user's unit."""

import torch
from torch import nn

from fl_debias.models.split import SplitModel
from fl_debias.tasks.base import Task
from fl_debias.tasks.number import NumberTask


def to_standard_units(model: SplitModel, task: Task) -> None:
    if isinstance(task, NumberTask):
        rescale(model.head, 1 / task.deviation, -task.mean / task.deviation)


def to_users_unit(model: SplitModel, task: Task) -> None:
    if isinstance(task, NumberTask):
        rescale(model.head, task.deviation, task.mean)


@torch.no_grad()
def rescale(head: nn.Linear, factor: float, shift: float) -> None:
    bias = head.weight.new_zeros(1) if head.bias is None else head.bias
    head.bias = nn.Parameter((bias.double() * factor + shift).float(), head.weight.requires_grad)
    head.weight.mul_(factor)
