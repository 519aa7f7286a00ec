"""The server's half of DBE, for any Flower strategy. The client's half is `clients.dbe`."""

import math
import statistics
from collections.abc import Iterable, Iterator
from logging import INFO, WARNING
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from flwr.serverapp.strategy.dp_adaptive_clipping import DifferentialPrivacyAdaptiveBase
from flwr.serverapp.strategy.dp_fixed_clipping import DifferentialPrivacyFixedClippingBase
from pydantic import ValidationError

from fl_debias.algorithms.dbe import DbeSettings
from fl_debias.base.callers import is_called_by
from fl_debias.base.errors import UserError
from fl_debias.base.settings import did_you_mean

__all__ = ["DBE"]

_PRIVATE = DifferentialPrivacyAdaptiveBase, DifferentialPrivacyFixedClippingBase


class DBE(Strategy):
    """Adds DBE to a strategy, which goes on sampling the clients and aggregating their weights.

    `settings` are fields of `DbeSettings`, such as `kappa`; the clients get them from here.
    `client_mean` is "running" unless you set it.

        strategy = DBE(FedAvg(fraction_train=0.5), kappa=0.1)
        result = strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=10)

    The first round's clients train once more ahead of it, to agree on a mean of their features.
    Flower's differential privacy would not cover those means, so with it they are not asked for.
    """

    def __init__(self, strategy: Strategy, **settings: Any) -> None:
        if not isinstance(strategy, Strategy):
            raise UserError(
                "DBE wraps an instance of a strategy from flwr.serverapp.strategy, as in "
                f"DBE(FedAvg()), not {strategy!r}."
            )
        if any(isinstance(inner, DBE) for inner in _nested(strategy)):
            raise UserError("This strategy is wrapped in DBE already.")
        self.strategy, self.settings = strategy, _settle(settings)
        if any(
            isinstance(s, _PRIVATE) or hasattr(s, "noise_multiplier") for s in _nested(strategy)
        ):
            self._go_without_means()
        self._reset(timeout=3600)  # for when another wrapper's `start` is the one that runs

    def _reset(self, timeout: float) -> None:
        self.consensus: list[float] | None = None
        self._timeout, self._warmed_up, self._answered = timeout, False, False

    def _go_without_means(self) -> None:
        settings = self.settings
        if settings.mean_regularization and "mean_regularization" in settings.model_fields_set:
            raise UserError(
                "mean_regularization=True would collect the clients' feature means without noise, "
                "which undoes the strategy's differential privacy. Leave that setting out."
            )
        self.settings = settings.model_copy(update={"mean_regularization": False})

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        """As `Strategy.start`. A strategy that has a `start` of its own gets to run it."""
        self._reset(timeout)
        if type(self.strategy).start is Strategy.start:
            return super().start(grid, initial_arrays, num_rounds, timeout, *args, **kwargs)
        relay = cast(Grid, _Relay(grid, self))
        return self.strategy.start(relay, initial_arrays, num_rounds, timeout, *args, **kwargs)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._send(self.strategy.configure_train(server_round, arrays, config, grid), grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return self.strategy.aggregate_train(server_round, self._receive(replies))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = self.strategy.configure_evaluate(server_round, arrays, config, grid)
        return self._send(messages, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    def summary(self) -> None:
        log(INFO, "\t├──> DBE settings: %s", self.settings)
        self.strategy.summary()

    def _send(self, messages: Iterable[Message], grid: Grid) -> list[Message]:
        if is_called_by(*_PRIVATE):
            self._go_without_means()
        messages = list(messages)
        training = list(filter(_trains, messages))
        if training and self.settings.mean_regularization and not self._warmed_up:
            # Copies, since asking a strategy twice would move its schedules and its accountant.
            copies = [
                Message(
                    self._content(message),
                    message.metadata.dst_node_id,
                    message.metadata.message_type,
                    group_id=message.metadata.group_id,
                )
                for message in training
            ]
            log(INFO, "DBE: warming up %d nodes, whose weights are discarded", len(copies))
            for reply in self._receive(grid.send_and_receive(copies, timeout=self._timeout)):
                if reply.has_error():
                    log(WARNING, "DBE: a node failed in the warm-up: %s", reply.error.reason)
            self._warmed_up = True
        for message in messages:
            message.content = self._content(message)
        return messages

    def _content(self, message: Message) -> RecordDict:
        """Flower's clipping mods allow one ConfigRecord, so ours go into a copy of that one."""
        name, config = next(iter(message.content.config_records.items()), ("dbe", ConfigRecord()))
        config = ConfigRecord({**config, "dbe-settings": self.settings.model_dump_json()})
        if self.consensus is not None:
            config["dbe-consensus"] = self.consensus
        return RecordDict({**message.content, name: config})

    def _receive(self, replies: Iterable[Message]) -> list[Message]:
        """The replies as they would be without DBE, whose reports go into the consensus."""
        replies = list(replies)
        trained = [reply.content for reply in replies if _trains(reply) and reply.has_content()]
        reports = [(c.pop("dbe"), self._weight(c)) for c in trained if "dbe" in c.config_records]
        self._answered |= bool(reports)
        if trained and not self._answered:
            raise UserError(
                "The strategy is wrapped in DBE, but no client answers with DBE. In the train "
                "handler, call clients.dbe.attach before training and clients.dbe.finish after it."
            )
        if self.consensus is None or self.settings.consensus == "every-round":
            means = [(report["mean"], weight) for report, weight in reports if "mean" in report]
            self.consensus = _average(means, self.consensus)
        if trained and self.settings.mean_regularization and self.consensus is None:
            log(
                WARNING,
                "DBE: no client has sent a feature mean, so DBE has not begun. If they train on "
                "one sample at a time, set client_mean='exact'. Under LocalDpMod none is sent.",
            )
        return replies

    def _weight(self, content: RecordDict) -> Any:
        """What the strategy weights this reply by."""
        keys = (getattr(inner, "weighted_by_key", None) for inner in _nested(self.strategy))
        key = next(filter(None, keys), "num-examples")
        return next((record[key] for record in content.metric_records.values() if key in record), 1)


class _Relay:
    """A grid that adds DBE to the exchanges of a loop that is not ours."""

    def __init__(self, grid: Grid, dbe: DBE) -> None:
        self._grid, self._dbe = grid, dbe

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        messages = self._dbe._send(messages, self._grid)
        return self._dbe._receive(self._grid.send_and_receive(messages, timeout=timeout))


def _settle(given: dict[str, Any]) -> DbeSettings:
    for name in given.keys() - DbeSettings.model_fields.keys():
        hint = did_you_mean(name, DbeSettings.model_fields)
        raise UserError(f"DBE has no setting '{name}'. {hint}")
    try:
        # The exact mean would need the clients' data, which their own loops do not hand over.
        settings = DbeSettings.model_validate({"client_mean": "running"} | given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"DBE's setting '{problem['loc'][0]}': {problem['msg']}.") from None
    off = {"prbm": False, "mean_regularization": False}
    return settings if settings.enabled else settings.model_copy(update=off)


def _nested(strategy: object) -> Iterator[Strategy]:
    """A strategy and those inside it, under the name that Flower's wrappers use."""
    while isinstance(strategy, Strategy):
        yield strategy
        strategy = getattr(strategy, "strategy", None)


def _trains(message: Message) -> bool:
    return message.metadata.message_type.partition(".")[0] == MessageType.TRAIN


def _average(reports: list[tuple[Any, Any]], previous: list[float] | None) -> list[float] | None:
    """The weighted mean of the sound reports: one client's NaN would reach every client's loss."""
    sound = [
        (mean, weight)
        for mean, weight in reports
        if isinstance(mean, list)
        and all(isinstance(x, int | float) and math.isfinite(x) for x in (*mean, weight))
        and mean
        and weight > 0
    ]
    if sound:
        size = len(previous) if previous else statistics.mode(len(mean) for mean, _ in sound)
        sound = [(mean, weight) for mean, weight in sound if len(mean) == size]
    if len(sound) < len(reports):
        log(WARNING, "DBE: left out %d malformed feature means", len(reports) - len(sound))
    if not sound:
        return previous
    means, weights = zip(*sound, strict=True)
    return np.average(means, axis=0, weights=weights).tolist()
