"""DBE (Zhang et al., 2023): a private feature offset, and a pull towards a consensus mean."""

from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn

from bise_pruning.samples.indexed import Samples
from fl_debias.algorithms.base import Plugin, ServerPlugin, Settings, Step, Update
from fl_debias.base.tensors import Tensors
from fl_debias.models.split import SplitModel


class DbeSettings(Settings):
    enabled: bool = True
    """Add DBE to the algorithm. FedRep, Ditto and local training run without it."""
    prbm: bool = True
    """Train a private vector that is added to the features."""
    mean_regularization: bool = True
    """Pull the client's running feature mean towards the consensus mean."""
    kappa: float = Field(default=0.05, ge=0)
    """Weight of that pull. It is small, since a stronger one has not helped in our runs."""
    momentum: float = Field(default=1.0, gt=0, le=1)
    """The paper's mu: the share of each batch in the running mean."""
    distance: Literal["mse", "squared-norm"] = "mse"
    """Half the mean squared difference, as in the authors' code, or its plain sum."""
    client_mean: Literal["running", "exact"] = "exact"
    """What a client reports: the mean over all its training data, or the paper's running mean."""
    consensus: Literal["once", "every-round"] = "once"
    """Aggregate the mean after the warm-up only, or anew in every round."""


class Dbe(Plugin):
    def __init__(self, features: int, settings: DbeSettings) -> None:
        super().__init__()
        self.settings = settings
        self.prbm = nn.Parameter(torch.zeros(features)) if settings.prbm else None
        self.warming_up = False

    def begin(self, model: SplitModel, broadcast: Tensors, seed: int) -> None:
        self.consensus = broadcast["mean"].to(model.device) if broadcast else None
        self.warming_up = self.settings.mean_regularization and self.consensus is None
        self.running_mean = torch.zeros(model.head.in_features, device=model.device)

    def offset(self) -> Tensor | None:
        return None if self.warming_up else self.prbm

    def penalty(self, step: Step) -> Tensor | None:
        if not self.settings.mean_regularization:
            return None
        mean = step.features.mean(dim=0)
        if self.settings.momentum < 1:
            mean = self.running_mean.lerp(mean, self.settings.momentum)
        self.running_mean = mean.detach()
        if self.consensus is None:
            return None
        difference = mean - self.consensus
        return self._weight() * difference.dot(difference)

    def penalty_gradient(self, features: NDArray[np.float32]) -> NDArray[np.float32] | None:
        """In place of `penalty`, for a loop without autograd: its gradient in any one sample."""
        if not self.settings.mean_regularization:
            return None
        mean, momentum = self.running_mean.numpy(), self.settings.momentum
        mean[:] = (1 - momentum) * mean + momentum / len(features) * features.sum(0)
        if self.consensus is None:
            return None
        return 2 * self._weight() * momentum / len(features) * (mean - self.consensus.numpy())

    def _weight(self) -> float:
        scale = 0.5 / len(self.running_mean) if self.settings.distance == "mse" else 1.0
        return self.settings.kappa * scale

    def finish(self, model: SplitModel, samples: Samples) -> Tensors:
        due = self.warming_up or self.settings.consensus == "every-round"
        # The mean of a single sample would be that sample's features.
        if not (self.settings.mean_regularization and due and len(samples) > 1):
            return {}
        if self.settings.client_mean == "exact":
            return {"mean": model.features(samples).mean(dim=0)}
        return {"mean": self.running_mean}


class Consensus(ServerPlugin):
    """The clients' means, weighted by their sizes."""

    warms_up = True

    def __init__(self, features: int) -> None:
        self.features = features

    def report_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"mean": (self.features,)}

    def next_state(self, state: Tensors, mean: Update) -> Tensors:
        return mean.report or state
