"""SCAFFOLD (Karimireddy et al., 2020): each local gradient is corrected for the client's drift.

A control variate is an estimate of a gradient: the client's own, and on the server that of all
clients. Each step gains their difference.
"""

import torch
from torch import Tensor, nn

from bise_pruning.samples.indexed import Samples
from fl_debias.algorithms.base import Algorithm, Plugin, ServerPlugin, Update
from fl_debias.base.tensors import Tensors
from fl_debias.models.split import SplitModel


def _trained(model: SplitModel) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


class Control(Plugin):
    """Its new variate is the mean of the round's uncorrected gradients.

    Under plain SGD that is the paper's second option, which reads it off the weights' change.
    Taken from the gradients, it also holds with momentum and Adam.
    """

    def __init__(self, model: SplitModel) -> None:
        super().__init__()
        self.variate: Tensor
        self.register_buffer("variate", torch.zeros(sum(p.numel() for p in _trained(model))))

    def begin(self, model: SplitModel, broadcast: Tensors, seed: int) -> None:
        self.total, self.steps = torch.zeros_like(self.variate), 0
        self.correction = broadcast["variate"].to(self.variate) - self.variate

    def adjust_gradients(self, model: SplitModel) -> None:
        weights, self.steps = _trained(model), self.steps + 1
        sizes = [weight.numel() for weight in weights]
        parts = zip(weights, self.total.split(sizes), self.correction.split(sizes), strict=True)
        for weight, total, correction in parts:
            if weight.grad is not None:
                total.view_as(weight).add_(weight.grad)
                weight.grad.add_(correction.view_as(weight))

    def finish(self, model: SplitModel, samples: Samples) -> Tensors:
        before, self.variate = self.variate, self.total / self.steps
        return {"change": self.variate - before}


class ServerControl(ServerPlugin):
    def __init__(self, model: SplitModel) -> None:
        self.size = sum(parameter.numel() for parameter in _trained(model))

    def initial_state(self) -> Tensors:
        return {"variate": torch.zeros(self.size)}

    def report_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"change": (self.size,)}

    def next_state(self, state: Tensors, mean: Update) -> Tensors:
        """It stays the mean of all the clients' variates, though only some take part."""
        return {"variate": state["variate"] + mean.share * mean.report["change"]}


class Scaffold(Algorithm):
    def plugins(self, model: SplitModel) -> dict[str, Plugin]:
        return {"control": Control(model)}

    def server_plugins(self, model: SplitModel) -> dict[str, ServerPlugin]:
        return {"control": ServerControl(model)}
