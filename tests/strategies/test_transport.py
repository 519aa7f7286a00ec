"""Replies come out in the order sent, and few are held, however they arrive."""

import random
import threading
from types import SimpleNamespace

import pytest
from flwr.app import Message, RecordDict
from hypothesis import given
from hypothesis import strategies as st

from strategies.federation.courier import Courier, Pace, exchange
from tests.support.grid import LocalGrid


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


def ask(grid, timeout):
    message = Message(RecordDict(), grid.get_node_ids()[0], "query.identify")
    (reply,) = Courier(grid, Pace.of_sites(1), timeout).deliver([message])
    return message, reply


def test_the_timeout_covers_an_upload_that_stalls():
    grid, over = LocalGrid(1), threading.Event()
    grid.push_messages = lambda messages: over.wait()
    try:
        assert ask(grid, 0.01)[1].error.reason == "no reply within 0.01 s."
    finally:
        over.set()


def test_an_upload_that_fails_gives_its_own_cause():
    grid = LocalGrid(1)
    grid.push_messages = lambda messages: 1 / 0
    with pytest.raises(ZeroDivisionError):
        ask(grid, 60)


@pytest.mark.parametrize(("timeout", "days"), [(None, 365), (3 * 86400, 3), (1e300, 365)])
def test_a_message_and_its_reply_outlive_the_wait(timeout, days):
    for message in ask(LocalGrid(1), timeout):
        assert not message.has_error()
        assert message.metadata.ttl > days * 86400
