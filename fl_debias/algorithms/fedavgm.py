"""FedAvgM (Hsu et al., 2019): the server's step has momentum from round to round."""

from pydantic import Field

from fl_debias.algorithms.base import Algorithm, ServerPlugin, Settings
from fl_debias.base.tensors import Tensors
from fl_debias.models.split import SplitModel


class FedAvgMSettings(Settings):
    server_momentum: float = Field(default=0.8, ge=0, lt=1)
    """The share of the last round's change that the server adds again."""


class ServerMomentum(ServerPlugin):
    def __init__(self, model: SplitModel, momentum: float) -> None:
        # Buffers, such as BatchNorm's statistics, are only averaged.
        self.names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
        self.momentum = momentum

    def next_weights(self, state: Tensors, before: Tensors, mean: Tensors) -> Tensors:
        weights = dict(mean)
        for name in self.names:
            change = f"server/change/{name}"
            weights[name] = mean[name] + self.momentum * state.get(change, 0)
            state[change] = weights[name] - before[name]
        return weights


class FedAvgM(Algorithm):
    settings_type = FedAvgMSettings

    def server_plugins(self, model: SplitModel) -> dict[str, ServerPlugin]:
        return {"momentum": ServerMomentum(model, self.settings.server_momentum)}
