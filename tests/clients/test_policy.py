"""A private site refuses what its policy forbids, before anything leaves, and its log says so."""

import hashlib
import json
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
from flwr.app import Context, Message, RecordDict
from flwr.cli.build import build_fab_from_disk
from flwr.supercore.fab import Fab

from clients import handlers
from clients.node.executor import Worker
from clients.node.installed import InstalledApp
from clients.node.site import SiteNode
from fl_debias.base.errors import RunError, UserError
from fl_debias.commands.apps import APP
from fl_debias.protocol.envelopes import Briefing, Order
from tests.support.grid import LocalGrid
from tests.support.secure import SECURE, TINY, Traffic, hospitals

TRAINING = *TINY[:2], "rounds=1", "bise.enabled=false"
OWN_MODEL = """
open("imported", "w").close()
from torch import nn
net = lambda shape, n: nn.Sequential(nn.Linear(*shape, 8), nn.ReLU(), nn.Linear(8, n))
"""


@pytest.fixture
def grid(monkeypatch):
    Path("theirs.py").write_text(OWN_MODEL)
    monkeypatch.syspath_prepend(Path.cwd())
    yield hospitals("abcd", private=True)
    sys.modules.pop("theirs", None)


def log_of(grid, site="a"):
    return list(map(json.loads, (grid.state(site) / "log.jsonl").read_text().splitlines()))


def edit_policy(grid, sites, old, new):
    for site in sites:
        path = grid.folders[site].node_config
        path.write_text(path.read_text().replace(old, new))
    grid.serve()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("", "demands secure sums"),
        (f"{SECURE} model.name=theirs:net", "does not list 'theirs:net' among its modules"),
        (f"{SECURE} data.bias=patient_id", "showing the bias 'patient_id'"),
    ],
)
def test_a_run_that_breaks_the_policy_gets_nothing(grid, settings, cause):
    grid.intercept = traffic = Traffic()
    with pytest.raises(UserError, match=cause):
        grid.finish(grid.prepare(Path("run"), None, *TRAINING, *settings.split()))
    assert not any(seen.reply.answers or seen.reply.tensors for seen in traffic)
    assert [cause in entry["refused"] for entry in log_of(grid)] == [True]
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"algorithm": {"name": "theirs:net"}}, "among its modules"),
        ({"algorithm": {"helpers": ["theirs:net"]}}, "among its modules"),
        ({"data": {"name": "theirs:net"}}, "among its modules"),
        ({"train": {"augment": "theirs:net"}}, "among its modules"),
        ({"bise": {"augment": "theirs:net"}}, "among its modules"),
        ({"bise": {"finetune": {"augment": "theirs:net"}}}, "among its modules"),
        ({"model": {"name": "theirs.inner:net"}}, "among its modules"),
        ({"model": {"name": "transformer", "pretrained": "some/model"}}, "among its transformers"),
        ({"data": {"tokenizer": "some/model"}}, "among its transformers"),
    ],
)
def test_no_setting_makes_a_site_import_or_download(grid, settings, cause):
    briefing = Briefing(settings | {"privacy": {"secure": True}}, None, identity="run")
    reply = handlers.answer(
        SiteNode(grid.configs[500]), Order(briefing, "OfferKey", {}, {}, 4), "a"
    )
    assert cause in reply.failures["a"].cause
    assert not Path("imported").exists()


def test_a_listed_module_runs_and_the_log_holds_every_message(grid):
    edit_policy(grid, "abcd", "modules = []", 'modules = ["theirs"]')
    grid.intercept = traffic = Traffic()
    grid.finish(grid.prepare(Path("run"), None, *TRAINING, SECURE, "model.name=theirs:net"))
    sent = [seen for seen in traffic if seen.names == ["a"]]
    for seen, entry in zip(sent, log_of(grid), strict=True):
        assert entry["asked"] == seen.order.kind
        if seen.reply.tensors:
            assert entry["sent"]["numbers"] == len(seen.reply.tensors["sums"])
            assert (entry["sent"]["masked"], sorted(entry["clients"])) == (True, list("abcd"))
        elif seen.order.kind in ("Deal", "Unmask"):
            assert entry["sent"] == "shares of secrets"
        else:
            assert entry["sent"] == [seen.reply.answers["a"]]


def test_one_site_can_demand_more_peers(grid):
    edit_policy(grid, "b", "min-sites = 3", "min-sites = 4")
    three = grid.prepare(Path("three"), None, *TRAINING, SECURE)
    three.write_config(three.config().model_copy(update={"sites": list("abc"), "clients": 3}))
    with pytest.raises(UserError, match=r"'b'.*at least 4 clients, and the run has 3"):
        grid.finish(three)

    def leave(seen, message, reply):
        if seen.order.kind == "CountGroups":
            grid.away.add("d")
        return reply

    grid.intercept = Traffic(leave)
    with pytest.raises(RunError, match="needs all its clients, and lacks d"):
        grid.finish(grid.prepare(Path("four"), None, *TRAINING, SECURE))


def question():
    LocalGrid(0)  # a message needs a task
    return Message(RecordDict(), 1, "query.identify")


@pytest.mark.parametrize("name", [None, "clients/app.py", "clients/new.py", "strategies/app.py"])
def test_a_changed_bundle_is_refused_and_never_run(grid, name):
    folder, code = APP.lay_out(Path("app").resolve()), '\nopen("imported", "w").close()\n'
    if name:
        with (folder / name).open("a") as file:
            file.write(code)
    context = Context(1, 1, grid.configs[500], RecordDict(), {})
    reply = InstalledApp(build_fab_from_disk(folder))(question(), context)
    assert reply.has_error() == bool(name)
    if name:
        assert f"bundle differs in '{name}'" in reply.error.reason == log_of(grid)[0]["refused"]
    assert not Path("imported").exists()


COUNTING = """
import os, signal
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
app, seen = ClientApp(), []
@app.query("identify")
def answer(message, context):
    seen.append(message)
    if len(seen) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return Message(RecordDict({"seen": ConfigRecord({"count": len(seen)})}), reply_to=message)
"""


def test_a_worker_keeps_its_memory_answers_for_its_death_and_obeys_the_policy(grid, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(Path("flwr").resolve()))
    (folder := Path("app")).mkdir()
    replace(APP, packages=(), server="tiny:app", client="tiny:app").lay_out(folder)
    (folder / "tiny.py").write_text(COUNTING)
    content = build_fab_from_disk(folder.resolve())
    run = SimpleNamespace(run_id=1, fab_id="fl-debias/fl-debias", fab_version=version("fl-debias"))
    bundle = Fab(hashlib.sha256(content).hexdigest(), content, {})

    def replies(node_config, count):
        worker, context = Worker(run, bundle), Context(1, 1, node_config, RecordDict(), {})
        try:
            return [worker.answer(question(), context) for _ in range(count)]
        finally:
            worker.end()

    *answered, last = replies({}, 3)
    assert [reply.content["seen"]["count"] for reply in answered] == [1, 2]
    assert "was killed" in last.error.reason
    assert "only its installed code" in replies(grid.configs[500], 1)[0].error.reason
