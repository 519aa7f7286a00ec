"""Send messages through a Flower grid, and take their replies in a fixed order."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from itertools import islice

from flwr.app import Error, Message
from flwr.serverapp import Grid

_DISPATCH_SECONDS = 0.25  # a simulation hands messages to its workers about ten times a second
_LEAST_UPLOAD_SECONDS = 1
_HOUR, _DECADE = 3600.0, 10 * 365 * 24 * 3600.0


@dataclass(frozen=True)
class Pace:
    window: int  # messages under way or waiting their turn, which bounds the server's memory
    unanswered: int
    poll_seconds: float
    first_poll_seconds: float = 0.001  # the pause grows with the wait

    @classmethod
    def of_simulation(cls, nodes: int, workers: int) -> "Pace":
        """For each dispatch Flower scans nodes x unanswered messages, so those must be few."""
        workers = workers or 8
        return cls(max(32, 4 * workers), max(2 * workers, 640 // nodes), 0.02)

    @classmethod
    def of_sites(cls, sites: int) -> "Pace":
        """All work at once, and each poll is a request to the SuperLink."""
        return cls(sites, sites, 0.15, 0.05)


class Courier:
    """Waits for no node that is known to be away, or to be still busy with an earlier message."""

    def __init__(self, grid: Grid, pace: Pace, timeout: float | None) -> None:
        self.grid, self.pace, self.timeout = grid, pace, timeout
        self._overdue: dict[int, tuple[str, float]] = {}  # node -> message id, when to try again

    def deliver(self, messages: list[Message]) -> Iterator[Message]:
        """A reply to each message, in order; an error stands in for one that did not come."""
        connected, busy = set(self.grid.get_node_ids()), self._still_busy()

        def excuse(message: Message) -> str | None:
            if message.metadata.dst_node_id not in connected:
                return "it is not connected."
            # A finished model is worth the wait.
            if message.metadata.dst_node_id in busy and message.metadata.message_type == "train":
                return "it has still not answered an earlier message."
            return None

        sent = (message for message in messages if not excuse(message))
        replies = exchange(self.grid, sent, self.pace, self.timeout)
        for message in messages:
            if cause := excuse(message):
                yield Message(Error(0, cause), reply_to=message)
            elif reply := next(replies)[1]:
                yield reply
            else:
                retry = time.monotonic() + (self.timeout or 0)
                self._overdue[message.metadata.dst_node_id] = message.metadata.message_id, retry
                yield Message(Error(0, f"no reply within {self.timeout} s."), reply_to=message)

    def _still_busy(self) -> set[int]:
        """A message can also be lost, so after one more time-out its node is asked again."""
        if self._overdue:
            late = self.grid.pull_messages([id_ for id_, _ in self._overdue.values()])
            answered = {reply.metadata.reply_to_message_id for reply in late}
            self._overdue = {
                node: (id_, retry)
                for node, (id_, retry) in self._overdue.items()
                if id_ not in answered and time.monotonic() < retry
            }
        return set(self._overdue)


def exchange(
    grid: Grid, messages: Iterable[Message], pace: Pace, timeout: float | None
) -> Iterator[tuple[Message, Message | None]]:
    """Each message with its reply, or None if none came in time, in the order sent."""
    unsent = iter(messages)
    under_way: deque[tuple[Message, str | None, float]] = deque()
    replies: dict[str, Message] = {}
    arrivals: deque[float] = deque()
    while True:
        while arrivals and arrivals[0] < time.monotonic() - _DISPATCH_SECONDS:
            arrivals.popleft()
        # As many more as were answered during one dispatch, so that quick ones keep workers busy.
        wanted = pace.unanswered + len(arrivals) - (len(under_way) - len(replies))
        if batch := list(islice(unsent, max(0, min(wanted, pace.window - len(under_way))))):
            sent = time.monotonic()
            is_up = _upload(grid, batch, timeout)
            under_way.extend((m, m.metadata.message_id if is_up else None, sent) for m in batch)
        if not under_way:
            return
        message, id_, sent = under_way[0]
        if id_ is None:
            yield under_way.popleft()[0], None
            continue
        if id_ not in replies:
            awaited = [i for _, i, _ in under_way if i is not None and i not in replies]
            for reply in grid.pull_messages(awaited):
                # An error reply for a lost node names no sender, only the message it answers.
                replies[reply.metadata.reply_to_message_id] = reply
                arrivals.append(time.monotonic())
        waited = time.monotonic() - sent
        if id_ in replies or (timeout and waited > timeout):
            under_way.popleft()
            yield message, replies.pop(id_, None)
        else:
            time.sleep(min(pace.poll_seconds, max(pace.first_poll_seconds, waited / 20)))


def _upload(grid: Grid, messages: list[Message], timeout: float | None) -> bool:
    """Whether it ended in time. Flower's own upload tries for ever, and cannot be stopped."""
    for message in messages:
        # Flower drops a message after 12 hours unless told otherwise. A late reply still shows
        # that its node is free, and a site's clock may be ahead.
        message.metadata.ttl = min(2 * (timeout or _DECADE) + 12 * _HOUR, _DECADE)
    if not timeout:
        grid.push_messages(messages)
        return True
    outcome: Future[object] = Future()

    def push() -> None:
        try:
            outcome.set_result(grid.push_messages(messages))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=push, daemon=True).start()
    if wait([outcome], min(max(timeout, _LEAST_UPLOAD_SECONDS), _DECADE)).not_done:
        return False
    outcome.result()
    return True
