"""What an algorithm may change about the one local loop and about the server's round."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn

from bise_pruning.samples.indexed import Samples
from fl_debias.base.settings import Settings
from fl_debias.base.tensors import Tensors
from fl_debias.models.split import SplitModel

__all__ = ["Algorithm", "Phase", "Plugin", "ServerPlugin", "Settings", "Step", "Update", "frozen"]


@dataclass(frozen=True)
class Step:
    """One batch of the local loop."""

    model: SplitModel
    inputs: Tensor
    labels: Tensor
    features: Tensor  # before any offset


class Plugin(nn.Module):
    """A client's addition to the local loop, built anew each round.

    Its `state_dict()` is private: it stays on the client's disk from round to round.
    """

    def begin(self, model: SplitModel, broadcast: Tensors, seed: int) -> None:
        """Before training. `broadcast` is the state of the server plug-in of the same name."""

    def offset(self) -> Tensor | None:
        """Added to the features ahead of the head."""
        return None

    def penalty(self, step: Step) -> Tensor | None:
        """Added to the loss."""
        return None

    def adjust_gradients(self, model: SplitModel) -> None:
        """Before each step of the optimiser, and after any clipping."""

    def finish(self, model: SplitModel, samples: Samples) -> Tensors:
        """After training. What it returns is sent to the server."""
        return {}


@dataclass(frozen=True)
class Update:
    """What clients trained, as a server plug-in sees it: their mean, or a single one's."""

    samples: int
    weights: Tensors
    report: Tensors  # from the client plug-in of the same name
    share: float = 1.0  # of all the clients' training rows, that these have


class ServerPlugin:
    """The server's side of a plug-in.

    Its state is checkpointed. It is also broadcast each round, but for names that begin "server/".
    """

    warms_up = False  # for a plain local epoch with its client plug-in, whose weights are discarded

    def initial_state(self) -> Tensors:
        return {}

    def report_shapes(self) -> dict[str, tuple[int, ...]]:
        """What a client may report; an update with anything else is left out."""
        return {}

    def next_state(self, state: Tensors, mean: Update) -> Tensors:
        """From the round's mean, weighted by size. A report's is over those who gave it."""
        return self.finish(state)

    def next_weights(self, state: Tensors, before: Tensors, mean: Tensors) -> Tensors:
        """The shared weights, from last round's and the clients' mean. It may update `state`."""
        return mean

    def collect(self, update: Update) -> None:
        """Called for each client of a round, in a fixed order.

        Override it only if a mean will not do: each client must then disclose its own update.
        """

    def finish(self, state: Tensors) -> Tensors:
        """The next state, once `collect` has seen all of the round's updates."""
        return state


@dataclass(frozen=True)
class Phase:
    """A stretch of the local loop. Its name seeds its batches."""

    name: str
    model: SplitModel
    parameters: Iterable[nn.Parameter]
    plugins: list[Plugin] = field(default_factory=list)
    epochs: int | None = None  # by default train.epochs


class Algorithm:
    """FedAvg. Other algorithms override the part in which they differ."""

    settings_type: ClassVar[type[Settings]] = Settings
    has_global_model: ClassVar[bool] = True
    takes_dbe: ClassVar[bool] = True
    needs_classes: ClassVar[bool] = False  # it cannot learn several labels, or a number

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def shares(self, name: str) -> bool:
        """Whether this entry of the model's state is averaged. The others stay on the client."""
        return True

    def plugins(self, model: SplitModel) -> dict[str, Plugin]:
        return {}

    def server_plugins(self, model: SplitModel) -> dict[str, ServerPlugin]:
        return {}

    def phases(self, model: SplitModel, plugins: dict[str, Plugin]) -> list[Phase]:
        return [Phase("train", model, model.parameters(), list(plugins.values()))]

    def personal_model(self, model: SplitModel, plugins: dict[str, Plugin]) -> SplitModel:
        """What the client predicts with."""
        return model


def frozen(module: nn.Module) -> Callable[..., Tensor]:
    """A fixed copy, as a function, so that a plug-in can hold it outside its private state."""
    return copy.deepcopy(module).eval().requires_grad_(False).forward
