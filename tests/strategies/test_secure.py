"""Secure sums change no weight, and the server receives only noise and what the docs list."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clients.phases import secure
from fl_debias.base import storage
from fl_debias.base.errors import RunError, UserError
from fl_debias.data.inputs.aggregates import moments, standardisation
from fl_debias.protocol.statistics import Measure, StatisticSums
from tests.clients.test_sites import a_table, arrays, texts
from tests.support.grid import LocalGrid, on_reply, tampering
from tests.support.runs import QUICK, finish, prepare, run, same, weights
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


@pytest.mark.parametrize("data", [a_table, texts, arrays])
def test_added_statistics_give_the_schema_of_a_plain_run(data):
    given = [word for word in data() if not word.startswith(("clients", "data.client"))]
    settings = *given, "clients=3", "rounds=1", "bise.enabled=false", "analysis=false"
    plain, masked = (run(Path(f"{len(s)}"), *settings, *s, preset=None) for s in ((), (SECURE,)))
    assert masked.roster_file.read_text() == plain.roster_file.read_text()
    assert same(weights(masked), weights(plain))


@given(st.lists(st.lists(st.floats(-1e150, 1e150), max_size=4), min_size=3, max_size=5))
def test_moments_of_any_size_are_added_without_rounding(clients):
    each, request = [moments(np.array(values)) for values in clients], Measure({}, ["0"])
    parts = [request.part({"kind": "array", "moments": [own]}) for own in each]
    total = StatisticSums(parts[0].counts, sum(part.moments for part in parts))
    assert standardisation([request.pooled(total, 0)["moments"]["0"]]) == standardisation(each)


def test_a_large_offset_costs_the_deviation_nothing():
    clients = [moments(1e9 + np.array(values)) for values in ([1.0, 3], [5.0, 7])]
    assert standardisation(clients) == (4, 1e9 + 4, 5**0.5)


@pytest.mark.parametrize(("factor", "resumes"), [(1 + 4e-16, True), (1 + 1e-9, False)])
def test_stored_scales_that_differ_only_by_rounding_are_kept(factor, resumes):
    folder = run(Path("run"), *a_table(), "rounds=1", "bise.enabled=false", preset=None)
    roster = storage.read_json(folder.roster_file)
    roster["schema"]["encoding"]["numeric"]["weight"]["mean"] *= factor
    storage.write_json(folder.roster_file, roster)
    if resumes:
        assert finish(folder).summary()["status"] == "completed"
    else:
        with pytest.raises(UserError, match="has changed"):
            finish(folder)


def unmasked_fields(traffic):
    def paths(prefix, fields):
        for key, value in fields.items():
            if key in ("key", "data", "inputs"):
                yield from paths(prefix, value)
            else:
                yield f"{prefix}.{key}"

    answers = ((s.order.kind, a) for s in traffic for a in s.reply.answers.values())
    return {path for kind, answer in answers for path in paths(kind, answer)}


def test_every_reply_is_noise_or_a_field_that_the_docs_list():
    grid = hospitals("abcd")
    plain = grid.finish(grid.prepare(Path("plain"), None, *TINY, "bise.bias_labels=false"))
    grid.intercept = traffic = Traffic()
    folder = grid.finish(grid.prepare(Path("run"), None, *TINY, "bise.bias_labels=false", SECURE))
    assert_same_weights(folder, plain)
    assert traffic.exposed() == set()
    assert not any(seen.reply.failures for seen in traffic)
    assert {seen.order.kind for seen in traffic if seen.reply.tensors} >= {
        *("Measure", "CountGroups", "TrainIdentifier", "InferBias", "WarmUp", "Train"),
        *("MaskGradient", "Finetune", "Score"),
    }
    described = [s.reply.answers[s.names[0]]["data"] for s in traffic if s.order.kind == "Describe"]
    assert not re.search(r'[^"\w-]\d', json.dumps([own["inputs"] for own in described]))
    assert "Site a" in (grid.state("a") / folder.identity() / "report.html").read_text()

    for at, data in enumerate((texts, arrays)):
        settings = [word for word in data() if not word.startswith(("clients", "data.client"))]
        settings += ["clients=3", "rounds=1", "bise.enabled=false", "analysis=false", SECURE]
        run(Path(f"{at}"), *settings, preset=None, intercept=traffic)
    listed = set(re.findall(r"`((?:OfferKey|Describe|Deal|Unmask)\.\w+)`", PAGE.read_text()))
    assert unmasked_fields(traffic) == listed - {"Describe.integers"}  # only for PyTorch data sets


def test_the_search_for_plain_replies_finds_each_kind_of_request(monkeypatch):
    monkeypatch.setattr(secure, "mask", lambda client, order, request, words, digest: words)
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


def test_declared_classes_replace_a_sites_own_labels():
    grid, settings = hospitals(), (*TINY[:4], "bise.enabled=false", SECURE)
    grid.intercept = traffic = Traffic()
    grid.finish(grid.prepare(Path("run"), None, *settings, "data.classes=No,Maybe,Yes"))
    described = [s.reply.answers[s.names[0]]["data"] for s in traffic if s.order.kind == "Describe"]
    assert [own["labels"] for own in described] == [["No", "Maybe", "Yes"]] * 3
    with pytest.raises(UserError, match=r"outside data\.classes\.$"):
        grid.finish(grid.prepare(Path("other"), None, *settings, "data.classes=No,Maybe"))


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
