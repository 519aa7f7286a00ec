"""Secure sums change no weight, and the server receives only noise and what the docs list."""

import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from clients.handlers import HANDLERS
from clients.phases import secure
from fl_debias.base.errors import RunError, UserError
from tests.clients.test_sites import a_table
from tests.support.grid import LocalGrid, on_reply, tampering
from tests.support.runs import QUICK, prepare, run, same, weights
from tests.support.secure import SECURE, TINY, Traffic, hospitals

STAGES = "global", "pruned", "finetuned"
PAGE = Path(__file__).parents[2] / "docs" / "privacy.md"


def assert_same_weights(one, other):
    assert all(same(weights(one, stage), weights(other, stage)) for stage in STAGES)


def test_the_demo_has_the_same_weights_and_figures_inline(finished):
    folder = run(Path("run"), *QUICK, SECURE)
    assert_same_weights(folder, finished)
    for stage in STAGES:
        assert folder.result(stage)["counts"] == finished.result(stage)["counts"]
        assert folder.result(stage)["clients"] == {"0": {}, "1": {}, "2": {}}
    assert folder.summary()["privacy"] == {"secure": True}
    assert "privacy" not in finished.summary()
    assert "Secure sums" in folder.report_file.read_text()


@pytest.mark.parametrize("quorum", [1, 0.5])
def test_a_node_that_answers_for_several_clients_sends_noise(quorum):
    settings = *a_table()[:1], *TINY, "data.ignore=hospital", "clients=5", "analysis=false"
    plain, traffic = run(Path("plain"), *settings, preset=None), Traffic()
    folder = prepare(Path("run"), *settings, SECURE, f"quorum={quorum}", preset=None)
    assert_same_weights(LocalGrid(2, traffic).finish(folder), plain)
    assert max(len(seen.names) for seen in traffic) == 3
    assert traffic.exposed() == set()
    assert ("Unmask" in {seen.order.kind for seen in traffic}) == (quorum < 1)


def test_every_reply_is_noise_or_an_answer_that_the_docs_list():
    grid = hospitals("abcd")
    plain = grid.finish(grid.prepare(Path("plain"), None, *TINY, "bise.bias_labels=false"))
    grid.intercept = traffic = Traffic()
    folder = grid.finish(grid.prepare(Path("run"), None, *TINY, "bise.bias_labels=false", SECURE))
    assert_same_weights(folder, plain)
    assert traffic.exposed() == set()
    assert not any(seen.reply.failures for seen in traffic)
    assert {seen.order.kind for seen in traffic if seen.reply.tensors} >= {
        *("CountGroups", "WarmUp", "Train"),
        *("MaskGradient", "Finetune", "Score"),
    }
    assert "Site a" in (grid.state("a") / folder.identity() / "report.html").read_text()
    answered = {seen.order.kind for seen in traffic if any(seen.reply.answers.values())}
    assert answered == set(re.findall(r"^\| `(\w+)`", PAGE.read_text(), re.MULTILINE)) & {*HANDLERS}


def test_the_search_for_plain_replies_finds_each_kind_of_request(monkeypatch):
    monkeypatch.setattr(secure, "mask", lambda c, o, r, words, d: functional.pad(words, (0, 3)))
    grid = hospitals()
    grid.intercept = traffic = Traffic()
    grid.finish(grid.prepare(Path("run"), None, *TINY, "bise.select=best", SECURE))
    assert traffic.exposed() == {seen.order.kind for seen in traffic if seen.reply.tensors}
    assert "ValidateMasks" in traffic.exposed()


def test_no_mask_serves_twice_and_none_follows_from_the_seed():
    grid, settings = hospitals(), (*TINY[:4], "bise.enabled=false", SECURE)
    grid.intercept = traffic = Traffic()
    for out in ("one", "other"):
        grid.finish(grid.prepare(Path(out), None, *settings))
    words = torch.cat([seen.reply.tensors["sums"] for seen in traffic if seen.reply.tensors])
    assert len(words.unique()) == len(words) > 1000


def test_a_damaged_reply_ends_the_run_and_changes_no_weight():
    grid = hospitals()
    folder = grid.prepare(Path("run"), None, *TINY, SECURE)
    grid.intercept = on_reply("Train", 2, tampering(lambda tensors: tensors["sums"].zero_()))
    with pytest.raises(RunError, match="a reply was damaged"):
        grid.finish(folder)
    assert folder.rounds_done() == 0


COLLECTING = """
from fl_debias.algorithms.base import Algorithm, ServerPlugin
class Peek(ServerPlugin):
    def collect(self, update): pass
class Nosy(Algorithm):
    def server_plugins(self, model): return {"peek": Peek()}
"""


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("clients=2", "at least 3 clients, and the run has 2"),
        ("clients=5 participation=0.4", "participation=0.4 samples 2"),
        ("clients=5 late_clients=1", "late_clients is 1"),
        ("clients=5 late_clients=3", "those that train are 2"),
        ("clients=201 partition.kind=iid partition.min_size=2", "at most 200"),
        ("algorithm.name=nosy:Nosy", "'peek' overrides `collect`"),
    ],
)
def test_what_cannot_work_on_sums_is_refused_before_the_run(settings, cause, monkeypatch):
    Path("nosy.py").write_text(COLLECTING)
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(UserError, match=cause):
        prepare(Path("run"), SECURE, *settings.split())
    assert not Path("run").exists()
