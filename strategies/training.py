"""Federated training: FedAvg, with the server's side of each plug-in."""

from collections import Counter

from fl_debias.algorithms.base import Update
from fl_debias.algorithms.registry import server_plugins
from fl_debias.base import seeds
from fl_debias.base.tensors import Tensors, WeightedMean, prefixed, section, snapshot
from fl_debias.models.split import SplitModel
from fl_debias.protocol.wire import Packet
from fl_debias.scores.counts import accuracy, add_up, group_accuracies
from strategies.checks import require_numbers, require_scores, require_tensors, shapes_of
from strategies.federation import Replies
from strategies.rounds import RoundStrategy
from strategies.session import Session

_TIMINGS = ("training_seconds", "evaluation_seconds", "serialisation_seconds")


class _WithPlugins(RoundStrategy):
    """The state holds model/... and plugins/NAME/... ."""

    def __init__(self, session: Session, name: str, rounds: int, model: SplitModel) -> None:
        self.algorithm = session.config.algorithm.build()
        with seeds.seeded(session.config.seed, "server", "plug-ins"):
            self.plugins = server_plugins(self.algorithm, session.config.dbe, model)
        state = prefixed("model", snapshot(model))
        for key, plugin in self.plugins.items():
            state |= prefixed(f"plugins/{key}", plugin.initial_state())
        super().__init__(session, name, rounds, state)

    def check(self, client: str, reply: Packet) -> None:
        require_numbers(reply, "loss")
        allowed = {
            f"{key}/{name}": shape
            for key, plugin in self.plugins.items()
            for name, shape in plugin.report_shapes().items()
        }
        require_tensors(reply, "reports", allowed, all_of_them=False)

    def collect(self, client: str, reply: Packet) -> None:
        for key, plugin in self.plugins.items():
            weights, report = (
                reply.sections.get("model", {}),
                section(key, reply.sections["reports"]),
            )
            plugin.collect(Update(self.session.sizes[client][0], weights, report))

    def finish_plugins(self) -> None:
        for key, plugin in self.plugins.items():
            state = plugin.finish(section(f"plugins/{key}", self.state))
            self.state |= prefixed(f"plugins/{key}", state)


class WarmUp(_WithPlugins):
    """One plain epoch on every client, for the plug-ins that start from its statistics."""

    route = "train.warm_up"

    def __init__(self, session: Session, model: SplitModel) -> None:
        super().__init__(session, "warm-up", 1, model)
        self.plugins = {key: plugin for key, plugin in self.plugins.items() if plugin.warms_up}

    def requests(self, round_: int) -> dict[str, Packet]:
        request = Packet(sections={"model": section("model", self.state)})
        return dict.fromkeys(self.session.members, request)

    def aggregate(self, round_: int, replies: Replies) -> dict[str, float]:
        for client, reply in replies:
            self.collect(client, reply)
        self.finish_plugins()
        return {}


class Training(_WithPlugins):
    """`notes` maps each client to the version of its private state that the server has seen."""

    route = "train.round"

    def __init__(self, session: Session, model: SplitModel) -> None:
        super().__init__(session, "train", session.config.rounds, model)
        self.notes = {"versions": {}}
        self.warm_up = WarmUp(session, model)

    def run(self) -> Tensors:
        if self.warm_up.plugins:
            self.state = self.warm_up.run()
        return super().run()

    def shared(self) -> Tensors:
        return {k: v for k, v in section("model", self.state).items() if self.algorithm.shares(k)}

    def requests(self, round_: int) -> dict[str, Packet]:
        members, versions = self.session.members, self.notes["versions"]
        count = max(1, round(self.config.participation * len(members)))
        chosen = seeds.generator(self.config.seed, round_, "sample").permutation(len(members))[
            :count
        ]
        everything, shared = section("model", self.state), self.shared()
        plugins = section("plugins", self.state)
        score = round_ > 1 and (round_ - 1) % self.config.evaluate_every == 0
        return {
            client: Packet(
                {"round": round_, "version": versions.get(client), "score": score},
                # Private parts go out once, as their starting point.
                {"model": shared if client in versions else everything, "plugins": plugins},
            )
            for client in (members[position] for position in sorted(chosen))
        }

    def check(self, client: str, reply: Packet) -> None:
        super().check(client, reply)
        require_numbers(reply, "saved", *_TIMINGS)
        require_tensors(reply, "model", shapes_of(self.shared()))
        require_scores(reply, self.session.schema.group_shape, self.session.sizes[client])

    def aggregate(self, round_: int, replies: Replies) -> dict[str, float]:
        mean, sums = WeightedMean(), Counter[str]()
        counts: Tensors = {}
        for client, reply in replies:
            size = self.session.sizes[client][0]
            mean.add(reply.sections["model"], size)
            self.collect(client, reply)
            counts = add_up([counts, reply.sections["counts"]])
            sums.update({key: reply.fields[key] for key in _TIMINGS})
            sums.update(loss=reply.fields["loss"] * size, clients=1)
            if reply.fields["saved"]:
                self.notes["versions"][client] = round_
        self.state |= prefixed("model", mean.result())
        self.finish_plugins()
        if counts:
            scores = group_accuracies(counts.get("test"))
            scores["personalized_accuracy"] = accuracy(counts.get("personal"))
            self.session.metrics.record(self.name, round_ - 1, scores)
        return {**sums, "loss": sums["loss"] / mean.total}
