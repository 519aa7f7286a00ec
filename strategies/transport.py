"""Send messages through a Flower grid, and take their replies in a fixed order."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from flwr.app import Message
from flwr.serverapp import Grid

POLL_SECONDS = 0.01


def exchange(
    grid: Grid, messages: Iterable[Message], window: int, timeout: float | None
) -> Iterator[tuple[Message, Message | None]]:
    """Each message with its reply, or None if none came in time, in the order sent.

    At most `window` are under way or waiting their turn, which bounds the server's memory, and
    Flower's scans over pending messages.
    """
    unsent = iter(messages)
    under_way: deque[tuple[Message, str, float]] = deque()
    replies: dict[str, Message] = {}
    while True:
        if batch := list(islice(unsent, window - len(under_way))):
            deadline = time.monotonic() + (timeout or float("inf"))
            grid.push_messages(batch)
            under_way.extend((message, message.metadata.message_id, deadline) for message in batch)
        if not under_way:
            return
        message, id_, deadline = under_way[0]
        if id_ not in replies:
            awaited = [other for _, other, _ in under_way if other not in replies]
            # An error reply for a lost node names no sender, only the message that it answers.
            replies |= {r.metadata.reply_to_message_id: r for r in grid.pull_messages(awaited)}
        if id_ in replies or time.monotonic() > deadline:
            under_way.popleft()
            yield message, replies.pop(id_, None)
        else:
            time.sleep(POLL_SECONDS)
