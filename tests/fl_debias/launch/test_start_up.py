"""What makes the first round come early, without starting Flower."""

import subprocess
import sys
import threading
from pathlib import Path
from queue import Queue
from types import SimpleNamespace

import pytest

from fl_debias.commands.ahead import simulates_here
from fl_debias.launch import host, runtime
from fl_debias.launch.resources import Resources

OPTIMISE = """
import sys, torch
from bise_pruning.graph.cost import count_macs

def results():
    for kind in (torch.optim.SGD, torch.optim.Adam, torch.optim.LBFGS):
        torch.manual_seed(0)
        model, inputs = torch.nn.Linear(3, 2), torch.randn(4, 3)
        optimizer = kind(model.parameters(), lr=0.1)

        def closure():
            optimizer.zero_grad()
            (loss := model(inputs).square().sum()).backward()
            return loss

        yield [optimizer.step(closure).item() for _ in range(3)], count_macs(model, inputs)
"""


def test_a_tuned_worker_optimises_as_any_other_and_loads_neither_compiler_nor_charts():
    heavy = {"torch._dynamo", "matplotlib", "sklearn"}
    ending = f"print(list(results()), {heavy} & set(sys.modules))"
    script = f"import clients.node.worker\n{OPTIMISE}{ending}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    exec(OPTIMISE, plain := {})
    assert done.stdout == f"{list(plain['results']())} set()\n", done.stderr


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], True),
        (["demo", "--out=x"], True),
        (["demo", "engine=inline"], False),
        (["demo", "coordinator=somewhere"], False),
        (["config.yaml"], False),
        (["."], False),
        ([".", "engine=flower"], True),
        (["broken.yaml"], False),
    ],
)
def test_flower_starts_ahead_only_for_a_simulation_through_it(words, expected):
    Path("config.yaml").write_text("engine: inline\n")
    Path("broken.yaml").write_text("a: [")
    assert simulates_here(words) == expected


def test_runs_share_flower_while_they_need_the_same_workers(monkeypatch):
    ended = []

    def start(self, app, tree):
        self.resources, self.tree = None, SimpleNamespace(end=lambda: ended.append(self))

    def used(workers):
        own = runtime.take("app", resources := Resources(9, workers, 0, False))
        own.resources = resources
        runtime.give_back(own)
        return own

    monkeypatch.setattr(runtime, "ProcessTree", lambda log: None)
    monkeypatch.setattr(runtime.Runtime, "__init__", start)
    monkeypatch.setattr(runtime.Runtime, "is_alive", lambda self: True)
    with runtime.keeping_flower("app"):
        first, second, third = used(2), used(2), used(3)
        assert first is second is not third
        assert ended == [first]
    alone = used(3)
    assert ended == [first, third, alone]


def test_messages_from_before_and_after_its_start_are_dispatched_once():
    waiting = [1, 1, 2]
    state = SimpleNamespace(
        store_message_ins=waiting.append,
        get_message_ins=lambda node_id, limit: (
            [waiting.pop(waiting.index(node_id))] if node_id in waiting else []
        ),
    )
    queue, stop = Queue(), threading.Event()
    threading.Thread(target=host._dispatch, args=(state, queue, [1, 2], stop), daemon=True).start()
    assert sorted(queue.get(timeout=30) for _ in range(3)) == [1, 1, 2]
    state.store_message_ins(2)
    assert queue.get(timeout=30) == 2
    stop.set()
    assert queue.empty()
