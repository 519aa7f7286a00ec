"""Replies come out in the order sent, and few are held, however they arrive."""

import random
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from strategies.federation.courier import Pace, exchange


class ShuffledGrid:
    def __init__(self, seed):
        self.random, self.pushed = random.Random(seed), 0

    def push_messages(self, messages):
        self.pushed += len(messages)

    def pull_messages(self, ids):
        ready = self.random.sample(ids, self.random.randint(0, len(ids)))
        return [SimpleNamespace(metadata=SimpleNamespace(reply_to_message_id=i)) for i in ready]


@given(st.integers(0, 200), st.integers(1, 40), st.integers(1, 40), st.integers())
def test_order_and_window(count, window, unanswered, seed):
    grid, taken = ShuffledGrid(seed), []
    messages = [SimpleNamespace(metadata=SimpleNamespace(message_id=i)) for i in range(count)]
    for _, reply in exchange(grid, messages, Pace(window, unanswered, 0), None):
        assert grid.pushed - len(taken) <= window
        taken.append(reply.metadata.reply_to_message_id)
    assert taken == list(range(count))
