"""A client's model and plug-ins for one message: the server's weights plus its private state."""

import torch
from torch import Tensor

from clients.local.trainer import train_phase
from clients.node.client import Client
from fl_debias.algorithms.base import Algorithm, Phase, Plugin
from fl_debias.algorithms.recipe import TrainSettings
from fl_debias.algorithms.registry import client_plugins
from fl_debias.base import seeds
from fl_debias.base.tensors import Tensors, prefixed, section, snapshot


class Learner:
    def __init__(
        self, client: Client, weights: Tensors, private: Tensors, plain: bool = False
    ) -> None:
        """A `plain` learner ignores the configured algorithm and DBE, and runs FedAvg."""
        self.client, self.config = client, client.config
        self.algorithm = Algorithm(None) if plain else self.config.algorithm.build()
        self.model = client.run.skeleton.eval()
        self.model.load_state_dict(weights | section("model", private))
        with client.seeded("plug-ins"):
            self.plugins = (
                {} if plain else client_plugins(self.algorithm, self.config.dbe, self.model)
            )
        for name, plugin in self.plugins.items():
            if state := section(f"plugins/{name}", private):
                plugin.load_state_dict(state)
        self.moments = section("optimizer", private)

    def train(self, round_: int, broadcast: Tensors) -> tuple[float, Tensors]:
        """One round's local work. Returns the loss, and the plug-ins' reports to the server."""
        settings, phases = self.config.train, self.algorithm.phases(self.model, self.plugins)
        lr = settings.rate(round_, self.config.rounds)
        return self._run(phases, self.plugins, broadcast, settings, lr, (round_, "train"))

    def plain_epoch(
        self, purpose: str, round_: int, plugins: list[str], broadcast: Tensors
    ) -> tuple[float, Tensors]:
        """One epoch of FedAvg with only these plug-ins, for the warm-up or the identifier."""
        settings = self.config.train.model_copy(update={"epochs": 1, "keep_optimizer": False})
        active = {name: plugin for name, plugin in self.plugins.items() if name in plugins}
        phases = Algorithm(None).phases(self.model, active)
        return self._run(phases, active, broadcast, settings, settings.lr, (round_, purpose))

    def _run(
        self,
        phases: list[Phase],
        active: dict[str, Plugin],
        broadcast: Tensors,
        settings: TrainSettings,
        lr: float,
        occasion: tuple[int, str],
    ) -> tuple[float, Tensors]:
        samples, context = self.client.data.train, (self.config.seed, self.client.name, *occasion)
        with seeds.seeded(*context):
            for name, plugin in active.items():
                plugin.begin(self.model, section(name, broadcast), seeds.derive(*context, name))
            for phase in phases:
                with seeds.seeded(*context, phase.name):
                    earlier = section(phase.name, self.moments)
                    loss, moments = train_phase(phase, samples, settings, lr, earlier)
                self.moments |= prefixed(phase.name, moments)
            reports: Tensors = {}
            for name, plugin in active.items():
                reports |= prefixed(name, plugin.finish(self.model, samples))
        return loss, reports

    def shared_and_private(self) -> tuple[Tensors, Tensors]:
        """What goes to the server, and what stays on this client's disk.

        The shared weights are not copied, so they hold only until the next `Learner` is made.
        """
        weights = {k: v.cpu().contiguous() for k, v in self.model.state_dict().items()}
        shared = {name: value for name, value in weights.items() if self.algorithm.shares(name)}
        private = prefixed("model", {k: v.clone() for k, v in weights.items() if k not in shared})
        for name, plugin in self.plugins.items():
            private |= prefixed(f"plugins/{name}", snapshot(plugin))
        return shared, private | prefixed("optimizer", self.moments)

    def offset(self) -> Tensor:
        total = torch.zeros(self.model.head.in_features, device=self.model.device)
        for plugin in self.plugins.values():
            if (offset := plugin.offset()) is not None:
                total += offset.detach()
        return total
