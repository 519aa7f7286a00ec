"""The server plug-ins of a run, driven together. Their state is under plugins/NAME/."""

from fl_debias.algorithms.base import ServerPlugin, Update
from fl_debias.base import seeds
from fl_debias.base.tensors import Tensors, prefixed, section
from fl_debias.folders.checkpoints import Checkpoint
from fl_debias.protocol.training import ClientUpdate, OwnUpdate, Shapes
from strategies.session import Session


class ServerPlugins:
    def __init__(self, session: Session, by_name: dict[str, ServerPlugin]) -> None:
        self.federation, self.seed, self.by_name = session.federation, session.config.seed, by_name
        self.all_rows = self.federation.rows(session.members).train
        self.read_single_updates = any(
            type(own).collect is not ServerPlugin.collect for own in by_name.values()
        )

    @staticmethod
    def broadcast(state: Tensors) -> Tensors:
        own = section("plugins", state)
        return {name: value for name, value in own.items() if name.split("/")[1] != "server"}

    @property
    def report_shapes(self) -> Shapes:
        shapes = {name: own.report_shapes() for name, own in self.by_name.items()}
        return {f"{name}/{k}": tuple(v) for name, own in shapes.items() for k, v in own.items()}

    def initial_state(self) -> Tensors:
        states = {name: own.initial_state() for name, own in self.by_name.items()}
        return {f"plugins/{name}/{k}": v for name, own in states.items() for k, v in own.items()}

    def next_weights(self, now: Checkpoint, before: Tensors, weights: Tensors) -> Tensors:
        for name, plugin in self.by_name.items():
            state = section(f"plugins/{name}", now.state)
            with seeds.seeded(self.seed, "server", now.round, name):
                weights = plugin.next_weights(state, before, weights)
            now.state |= prefixed(f"plugins/{name}", state)
        return weights

    def advance(
        self, now: Checkpoint, phase: str, heard: list[str], mean: ClientUpdate, what: str
    ) -> None:
        def collect(client: str, update: ClientUpdate) -> None:
            rows = self.federation.sizes[client].train
            with seeds.seeded(self.seed, "server", now.round, phase, client):
                for name, plugin in self.by_name.items():
                    plugin.collect(
                        Update(
                            rows,
                            update.weights,
                            section(name, update.reports),
                            rows / self.all_rows,
                        )
                    )

        if self.read_single_updates:
            shapes = {name: tuple(value.shape) for name, value in mean.weights.items()}
            self.federation.gather(OwnUpdate(shapes, self.report_shapes), heard, what, collect)
        rows = self.federation.rows(heard).train
        with seeds.seeded(self.seed, "server", now.round, phase):
            for name, plugin in self.by_name.items():
                update = Update(
                    rows, mean.weights, section(name, mean.reports), rows / self.all_rows
                )
                state = plugin.next_state(section(f"plugins/{name}", now.state), update)
                now.state |= prefixed(f"plugins/{name}", state)
