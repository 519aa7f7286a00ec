"""A site refuses what its policy forbids, before anything leaves, and its log says so."""

import io
import json
import re
import sys
from pathlib import Path

import pandas as pd
import pytest
from flwr.app import Context, Message, RecordDict
from flwr.cli.build import build_fab_from_disk

from clients import handlers
from clients.node import executor
from clients.node.installed import InstalledApp
from clients.node.site import SiteNode
from fl_debias.base.console import plain_console
from fl_debias.base.errors import RunError, UserError
from fl_debias.commands import runs
from fl_debias.commands.apps import APP
from fl_debias.commands.oversight import approve, print_sent
from fl_debias.protocol.envelopes import Briefing, Order
from strategies.federation import flower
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


def refusal_of(grid, briefing):
    order = Order(briefing, "OfferKey", {}, {}, 4)
    return handlers.answer(SiteNode(grid.configs[500]), order, "a").failures["a"].cause


def edit_policy(grid, sites, old, new):
    for site in sites:
        path = grid.folders[site].node_config
        path.write_text(path.read_text().replace(old, new))
    grid.serve()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("privacy.secure=false", "demands secure sums"),
        (f"{SECURE} model.name=theirs:net", "does not list 'theirs:net' among its modules"),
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
        ({"model": {"name": "transformer", "pretrained": "some/model"}}, "pretrained models"),
        ({"data": {"tokenizer": "some/model"}}, "pretrained models"),
        ({"model": {"name": "linear", "pretrained": "some/model"}}, "pretrained models"),
        ({"data": {"backbone": "/srv/some/folder"}}, "pretrained models"),
    ],
)
def test_no_setting_makes_a_site_import_or_download(grid, settings, cause):
    briefing = Briefing(settings | {"privacy": {"secure": True}}, None, identity="run")
    assert cause in refusal_of(grid, briefing)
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

    told = operator(print_sent, grid, "a", "run")
    masked = re.findall(r"([\d,]+) numbers, masked: only their sum over a, b, c, d can", told)
    count = sum(len(seen.reply.tensors.get("sums", ())) for seen in sent)
    assert sum(int(own.replace(",", "")) for own in masked) == count > 0
    assert told.count("\n- ") == len({seen.order.kind for seen in sent if not seen.reply.failures})
    assert 'model.name="theirs:net"' in told
    assert 'name: "a"' in told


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


@pytest.mark.parametrize(
    "encoding",
    [{"backbone": {"name": "some/model"}}, {"parts": {"x": {"tokenizer": "some/model"}}}],
)
def test_nor_can_the_agreed_schema_make_it_download(grid, encoding):
    briefing = Briefing({"privacy": {"secure": True}}, {"encoding": encoding}, identity="run")
    assert "'some/model' among its pretrained" in refusal_of(grid, briefing)


OFFERS = """[policy.offers]
label = ["outcome"]
features = ["weight", "visits"]
bias = ["sex"]
audit = ["ward"]
"""


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"label": "ward"}, "'ward' as label"),
        ({"label": "outcome,sex"}, "'sex' as label"),
        ({"bias": ["sex", "ward"]}, "'ward' as bias"),
        ({"bias": ["ward"], "client": "ward"}, "'ward' as bias"),
        ({"features": ["ward"]}, "'ward' as features"),
        ({"audit": ["PatientBirthDate"]}, "'PatientBirthDate' as audit"),
        ({"text": "ward"}, "'ward' as features"),
        ({"group": "ward"}, "'ward' as group"),
        ({"all_test": True}, "allows no `evaluate`"),
    ],
)
def test_a_column_serves_only_in_the_roles_that_it_is_offered_for(grid, data, cause):
    edit_policy(grid, "a", "# [policy.offers]", OFFERS + "#")
    edit_policy(grid, "a", "evaluate = true", "evaluate = false")
    briefing = Briefing({"data": data, "privacy": {"secure": True}}, None, identity="run")
    assert cause in refusal_of(grid, briefing)


def test_a_column_that_is_not_offered_is_no_feature_and_its_name_stays(grid):
    for site in "abcd":
        table = pd.read_csv(f"{site}.csv")
        table.assign(hiv_load=table.index % 17 / 3).to_csv(f"{site}.csv", index=False)
    edit_policy(grid, "abcd", "# [policy.offers]", OFFERS + "#")
    settings = "data.audit=ward", "data.bias_as_feature=true"
    folder = grid.finish(grid.prepare(Path("run"), None, *TRAINING, SECURE, *settings))
    assert "hiv_load" not in json.dumps([log_of(grid, site) for site in "abcd"])
    inputs = json.dumps(folder.saved("global").schema.encoding)
    used = {name for name in ("weight", "visits", "sex", "ward", "hiv_load") if name in inputs}
    assert used == {"weight", "visits"}


def operator(command, grid, site, *arguments):
    """What the command prints at the site."""
    folder, output = grid.folders[site], io.StringIO()
    text = folder.node_config.read_text()
    folder.node_config.write_text(text.replace('"state"', json.dumps(str(grid.state(site)))))
    command(plain_console(file=output), folder.path, *arguments)
    return output.getvalue()


def test_a_run_is_held_until_its_operator_has_approved_these_very_settings(grid, monkeypatch):
    monkeypatch.setattr(flower, "HELD_SECONDS", 0)
    edit_policy(grid, "b", "approve = false", "approve = true")
    folder, shown = grid.prepare(Path("run"), None, *TRAINING, SECURE), []

    def approve_at_the_third_asking(message, reply):
        if reply.has_error():
            assert not (grid.state("b") / "log.jsonl").exists() or len(shown) > 2
            shown.append(operator(approve, grid, "b", None))
            if len(shown) % 3 == 0:
                assert "The operator of 'b'" in folder.progress_file.read_text()
                operator(approve, grid, "b", shown[-1].split()[-1])
        return reply

    grid.intercept = approve_at_the_third_asking
    assert grid.finish(folder).absences() == {}
    assert len(shown) == 3
    assert 'data.label="outcome"' in shown[0]
    assert operator(approve, grid, "b", None) == "No run is waiting.\n"

    monkeypatch.setattr(runs, "serving_coordinator", lambda config: None)
    runs.reopen_to_resume(folder, {"rounds": 2, "timeout": 100})
    grid.finish(folder)
    assert len(shown) == 6
    assert "rounds=2" in shown[-1]


def test_a_run_that_is_never_approved_ends_and_says_so(grid, monkeypatch):
    monkeypatch.setattr(flower, "HELD_SECONDS", 0.1)
    edit_policy(grid, "b", "approve = false", "approve = true")
    with pytest.raises(RunError, match="'b': its operator has not approved"):
        grid.finish(grid.prepare(Path("run"), None, *TRAINING, SECURE, "timeout=1"))
    with pytest.raises(UserError, match="No run with the code"):
        operator(approve, grid, "b", "../../node")


def test_every_order_has_words_for_the_operator():
    wordless = [
        name
        for name, (kind, _) in handlers.HANDLERS.items()
        if not kind.__doc__ or kind.__doc__.startswith(f"{name}(")
    ]
    assert wordless == []


def test_a_worker_answers_for_its_death_and_is_ended_with_its_run(grid, monkeypatch):
    monkeypatch.setattr(executor, "CHECK_SECONDS", 0.01)
    bundle = build_fab_from_disk(APP.lay_out(Path("app").resolve()))
    killed, unwanted = (executor.Worker(1, 1, grid.configs[500], bundle) for _ in range(2))
    killed.process.kill()
    assert "was killed" in killed.answer(question(), lambda: True).error.reason
    assert unwanted.answer(question(), lambda: False) is None
    assert not unwanted.process.is_alive()
