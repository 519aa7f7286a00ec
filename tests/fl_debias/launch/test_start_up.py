"""What makes the first round come early, without starting Flower."""

import subprocess
import sys
from pathlib import Path

import pytest

from fl_debias.commands.ahead import simulates_here

OPTIMISE = """
import sys, torch
from torch.optim.optimizer import register_optimizer_step_post_hook

steps = []
register_optimizer_step_post_hook(lambda optimizer, *_: steps.append(type(optimizer).__name__))
loaded = {"matplotlib", "sklearn"} & set(sys.modules)
for kind in (torch.optim.SGD, torch.optim.Adam):
    kind(torch.nn.Linear(3, 2).parameters(), lr=0.1).step()
print(steps, loaded)
"""


def test_a_worker_leaves_a_users_optimisers_their_hooks_and_loads_no_charts():
    script = f"import clients.node.worker\n{OPTIMISE}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "['SGD', 'Adam'] set()\n", done.stderr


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
