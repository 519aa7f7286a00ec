"""Whole runs under privacy.epsilon: what leaves, and what it is charged."""

import math
import re
import shutil
from collections import Counter
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from flwr.app import Error, Message
from opacus.accountants import PRVAccountant
from scipy import integrate, stats

from clients import handlers
from clients.node.site import SiteNode
from clients.phases.private import gate
from clients.phases.private.table import RELEASES
from fl_debias import Predictor, load_model
from fl_debias.base.errors import RunError, UserError
from fl_debias.commands import runs
from fl_debias.deployment.serve import trust
from fl_debias.folders.deployment import SiteFolder
from fl_debias.folders.run import RunFolder
from fl_debias.protocol.envelopes import pack
from fl_debias.protocol.private.account import Account
from fl_debias.protocol.private.accounting import Budget
from fl_debias.protocol.releases import Release
from fl_debias.protocol.requests import Request
from fl_debias.protocol.startup import CountGroups
from strategies.federation import flower
from strategies.federation.federation import Federation
from tests.clients.test_policy import edit_policy, log_of
from tests.fl_debias.data.test_own_data import visits
from tests.support.grid import Crash, SiteGrid, crash, on_reply
from tests.support.private import COLUMNS, EVERYTHING, TABLE, TRAINING, releases
from tests.support.runs import prepare, run, same, weights
from tests.support.secure import SECURE, Traffic, hospitals

BUDGET = Budget(8, 1e-5)


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(flower, "REJOIN_SECONDS", 0)
    monkeypatch.setattr(runs, "serving_coordinator", lambda config: None)


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """Every phase, on private sites."""
    with chdir(tmp_path_factory.mktemp("done")):
        grid = hospitals(private=True)
        edit_policy(grid, "abc", "# epsilon = 8 ", "epsilon = 9 ")
        grid.intercept = traffic = Traffic()
        folder = grid.finish(grid.prepare(Path("run"), None, *EVERYTHING, SECURE))
        for config in grid.configs.values():
            config["data-path"] = str(Path(config["data-path"]).resolve())
    return SimpleNamespace(grid=grid, folder=folder, traffic=traffic)


def ledger_of(grid, site):
    (path,) = (grid.state(site) / "privacy.ledger").glob("*.json")
    return Account(path)


def test_the_summary_and_the_report_state_the_epsilon(done):
    summary = done.folder.summary()
    assert list(summary["stages"]) == ["global", "pruned", "finetuned", "thresholded"]
    assert summary["privacy"] == {
        "secure": True,
        "epsilon": pytest.approx(7.95, abs=0.05),
        "delta": 1e-5,
    }
    assert f"spent epsilon {summary['privacy']['epsilon']} " in done.folder.report_file.read_text()
    assert summary["stages"]["global"]["personalized_accuracy"] is None
    assert "carries noise" in " ".join(summary["warnings"])


def test_a_site_has_its_own_model_and_its_exact_figures(done):
    own = RunFolder(done.grid.state("a") / done.folder.identity())
    assert own.summary()["chosen"] == done.folder.summary()["chosen"]
    assert "Site a" in own.report_file.read_text()
    shared, personal = (load_model(own.path, "global", client) for client in (None, "a"))
    assert not torch.equal(shared.head.bias, personal.head.bias)
    predictor = Predictor(own.path, "global")
    assert not predictor.predict(visits(20)).notes


def test_nothing_leaves_but_releases_and_names(done):
    sent = [seen.asked for seen in done.traffic if seen.reply.tensors]
    assert set(map(type, sent)) > RELEASES.keys()
    assert all(asked.noise for asked in sent)
    assert done.traffic.exposed() == set()
    answers = {seen.order.kind: seen.reply.answers for seen in done.traffic if seen.reply.answers}
    assert answers.keys() == {"OfferKey", "Describe", "Compare", "Choose"}
    assert list(answers["Choose"].values()) == [{}]
    assert answers["Compare"]["c"] == {"sizes": [0, 0, 0], "notes": 0, "factors": {}}
    told = answers["Describe"]["c"]["data"]
    assert (told["labels"], told["biases"]) == (["No", "Yes"], {"sex": ["F", "M"]})
    assert (told["inputs"]["categorical"], told["sizes"]) == ({"ward": []}, [1, 1, 1])
    assert not re.search(r"\d", str(told | {"sizes": [], "vouchers": []}))


def asking(done, asked, **changes):
    like = next(seen.order for seen in done.traffic if seen.order.kind == "CountGroups")
    fields, tensors = pack(asked)
    order = replace(like, kind=type(asked).__name__, fields=fields, tensors=tensors, **changes)
    reply = handlers.answer(SiteNode(done.grid.configs[500]), order, ["a"])
    assert (reply.answers, reply.tensors) == ({}, {})
    return reply.failures["a"].cause


def test_a_site_answers_nothing_that_has_no_noise():
    config = prepare(Path("run"), *TRAINING, "clients=2").config()
    kinds = [kind for kind, _ in handlers.HANDLERS.values() if not issubclass(kind, Release)]
    for kind in (kind for kind in kinds if not kind.is_free):
        with pytest.raises(UserError, match="has no noise"):
            gate.admit(SimpleNamespace(config=config), object.__new__(kind))
    free = {kind.__name__ for kind in kinds if kind.is_free}
    assert free == {
        "Describe",
        "Compare",
        "ComputeFeatures",
        "OfferKey",
        "Deal",
        "Unmask",
        "Choose",
    }
    assert not any(kind.is_free for kind in kinds if issubclass(kind, Request))


def test_a_site_holds_the_server_to_the_runs_budget(done):
    before = ledger_of(done.grid, "a").releases
    assert "privacy.epsilon=8, is spent" in asking(done, CountGroups(answers=1, noise=2))
    assert "more clients than the run has" in asking(
        done, CountGroups(answers=1, noise=2), among=10**9
    )
    assert ledger_of(done.grid, "a").releases == before


def renyi(noise, rate, order):
    """From its definition, by integration."""

    def integrand(x):
        ratio = 1 - rate + rate * math.exp((2 * x - 1) / (2 * noise**2))
        return stats.norm.pdf(x, 0, noise) * ratio**order

    area, _ = integrate.quad(integrand, -12 * noise, order + 12 * noise, epsabs=0, limit=200)
    return math.log(area) / (order - 1)


def test_the_ledger_agrees_with_two_other_accountants_that_read_the_traffic(done):
    sent, order, costs = [seen.asked for seen in releases(done.traffic, "a")], BUDGET.order, []
    reported = done.folder.summary()["privacy"]["epsilon"]
    for split in ("train", "test"):
        steps = Counter((r.noise, r.sampling) for r in sent if split in r.reads)
        costs.append(sum(count * renyi(*how, order) for how, count in steps.items()))
        # Numerical composition is tight, so it lies a little below the Rényi bound.
        exact = PRVAccountant()
        exact.history = [(noise, min(rate, 1 - 1e-9), n) for (noise, rate), n in steps.items()]
        assert 0.75 * reported < exact.get_epsilon(1e-5, eps_error=0.1) <= reported
    for account in (*(ledger_of(done.grid, s) for s in "abc"), Account(done.folder.account_file)):
        assert account.cost(BUDGET) == pytest.approx(max(costs), rel=1e-6)
    # Canonne, Kamath and Steinke (2020), proposition 12.
    epsilon = max(costs) + math.log(1 - 1 / order) - math.log(1e-5 * order) / (order - 1)
    assert epsilon <= reported < epsilon + 0.001


@pytest.mark.parametrize(
    ("settings", "variance"), [("", 5), (SECURE, 5 / 3), (f"{SECURE} quorum=0.8", 5 / 2)]
)
def test_a_sum_holds_the_accounted_noise_even_without_two_of_five(settings, variance, monkeypatch):
    """With a drop-out allowed, four may remain, and two of those may tell the server theirs."""
    found, total = [], Federation.total

    def silent(client, request):
        return {k: torch.zeros(v.shape) for k, v in request.parts(client.run.schema).items()}

    def recording(self, request, *others):
        sums, heard = total(self, request, *others)
        if type(request).__name__ == "NoisyGradient":
            found.extend(part.flatten() / request.noise for part in sums.values.values())
        return sums, heard

    monkeypatch.setattr(Federation, "total", recording)
    monkeypatch.setitem(
        handlers.HANDLERS, "NoisyGradient", (handlers.HANDLERS["NoisyGradient"][0], silent)
    )
    grid = hospitals("abcde")
    how = *TABLE, "model.width=1", "dbe.enabled=false", "privacy.steps=2", *settings.split()
    grid.finish(grid.prepare(Path("run"), None, *how))
    assert float(torch.cat(found).var()) == pytest.approx(variance, rel=0.07)


def test_two_runs_with_one_seed_draw_different_noise():
    how = *TRAINING, "clients=2", "model.width=0.1", "bise.enabled=false", "dbe.enabled=false"
    one, other = (run(Path(out), *how) for out in ("one", "other"))
    assert one.config() == other.config()
    learnt = [name for name in weights(one) if not name.endswith("filters")]
    assert not any(torch.equal(weights(one)[name], weights(other)[name]) for name in learnt)
    assert one.roster_file.read_text() != other.roster_file.read_text()


def test_killed_in_each_phase_a_run_pays_for_all_that_left_and_nothing_twice():
    grid = hospitals()
    folder, traffic = grid.prepare(Path("run"), None, *EVERYTHING), Traffic()
    for kind, number in (
        *(("Histograms", 2), ("CountGroups", 3), ("NoisyFeatures", 2), ("NoisyGradient", 5)),
        *(("Score", 2), ("NoisyMaskGradient", 4), ("NoisyGradient", 5), ("CountTrainingScores", 3)),
        (None, 0),
    ):
        killing = on_reply(kind, number, crash)
        traffic.meddle = lambda seen, message, reply, killing=killing: killing(message, reply)
        grid.intercept, grid.unread = traffic, []
        if kind:
            with pytest.raises(Crash):
                grid.finish(folder)
        else:
            grid.finish(folder)
        for site in "abc":
            sent = {
                seen.reply.tensors["sums"].numpy().tobytes() for seen in releases(traffic, site)
            }
            paid = [Account(path) for path in grid.state(site).glob("privacy.ledger/*.json")]
            assert len(sent) == sum(len(account.releases) for account in paid)
    assert len(releases(traffic, "a")) > len(sent)
    assert ledger_of(grid, "a").releases == Account(folder.account_file).releases
    assert 7.9 < folder.summary()["privacy"]["epsilon"] <= 8


def test_resuming_gives_the_weights_of_an_undisturbed_run_with_the_same_noise(monkeypatch):
    monkeypatch.setattr(gate.noise, "uniform", lambda *shape: torch.full(shape, 0.25).double())
    grid = hospitals()
    whole = grid.finish(grid.prepare(Path("whole"), None, *EVERYTHING))
    folder = grid.prepare(Path("run"), None, *EVERYTHING)
    for kind, number in (("NoisyGradient", 11), ("NoisyMaskGradient", 4), ("NoisyGradient", 5)):
        grid.intercept, grid.unread = on_reply(kind, number, crash), []
        with pytest.raises(Crash):
            grid.finish(folder)
    max(folder.checkpoints.glob("global-steps/*")).write_bytes(b"damaged")
    grid.intercept, grid.unread = Traffic(), []
    assert same(weights(grid.finish(folder), "thresholded"), weights(whole, "thresholded"))


def test_a_reply_that_cannot_be_charged_does_not_leave(monkeypatch):
    def full(self, durable):
        if "privacy.ledger" in self.path.parts:
            raise RunError("The disk is full.")

    monkeypatch.setattr(Account, "save", full)
    grid = hospitals()
    grid.intercept = traffic = Traffic()
    with pytest.raises(RunError, match="disk is full"):
        grid.finish(grid.prepare(Path("run"), None, *TABLE))
    assert not any(seen.reply.tensors for seen in traffic)


@pytest.mark.parametrize("settings", [(), (SECURE, "quorum=0.5")])
def test_a_site_that_drops_out_gets_its_model_later_at_no_cost(settings):
    def lose(seen, message, reply):
        is_due = seen.order.kind == "Score" or getattr(seen.asked, "step", 0) == 2
        return (
            Message(Error(0, "killed."), reply_to=message)
            if is_due and seen.names == ["d"]
            else reply
        )

    grid = hospitals("abcd")
    grid.intercept = Traffic(lose)
    folder = grid.finish(grid.prepare(Path("run"), None, *TABLE, *settings))
    spent, counts = ledger_of(grid, "d").releases, folder.result("global")["noised"]
    grid.intercept = Traffic()
    assert runs.reopen_to_resume(folder, {})
    assert not grid.finish(folder).undelivered()
    assert (folder.result("global")["noised"] == counts) == bool(settings)
    assert ledger_of(grid, "d").releases == spent
    missed = Account(folder.account_file).releases
    assert [missed[key][0] for key in missed.keys() - spent.keys()] == ["CountTestScores"]


def test_a_policys_total_spans_runs():
    grid = hospitals(private=True)
    edit_policy(grid, "b", "# epsilon = 8 ", "epsilon = 9 ")
    with pytest.raises(UserError, match=r"'b'.*demands differential privacy"):
        grid.finish(grid.prepare(Path("without"), None, *COLUMNS, SECURE))
    assert "spent none" in trust(grid.folders["b"])
    grid.finish(grid.prepare(Path("first"), None, *TABLE, SECURE))

    grid.intercept = traffic = Traffic()
    with pytest.raises(UserError, match="would exceed its policy's total of 9") as refusal:
        grid.finish(grid.prepare(Path("second"), None, *TABLE, SECURE))
    assert not any(seen.reply.tensors for seen in traffic)
    assert "would exceed" in log_of(grid, "b")[-1]["refused"]
    room = re.search(r"room for (privacy.epsilon=[\d.]*\d)", str(refusal.value))[1]
    grid.finish(grid.prepare(Path("third"), None, *TABLE, SECURE, room))
    with pytest.raises(UserError, match="would exceed"):
        grid.finish(grid.prepare(Path("fourth"), None, *TABLE, SECURE, room))


def test_a_run_that_has_begun_stops_at_the_total_too():
    grid = hospitals(private=True)
    folder = grid.prepare(Path("run"), None, *TABLE, SECURE)
    grid.intercept = on_reply("NoisyGradient", 3, crash)
    with pytest.raises(Crash):
        grid.finish(folder)
    edit_policy(grid, "c", "# epsilon = 8 ", "epsilon = 5 ")
    with pytest.raises(UserError, match=r"'c'.*total epsilon of 5 is spent"):
        grid.finish(folder)


def test_a_site_refuses_a_delta_above_one_over_its_rows():
    grid = hospitals()
    grid.intercept = traffic = Traffic()
    with pytest.raises(UserError, match=r"privacy\.delta=0\.01 is above one over the number"):
        grid.finish(grid.prepare(Path("run"), None, *TABLE, "privacy.delta=0.01"))
    assert not any(seen.reply.answers or seen.reply.tensors for seen in traffic)


def test_a_lost_ledger_is_not_taken_for_an_empty_one():
    grid = hospitals()
    folder = grid.prepare(Path("run"), None, *TABLE, SECURE)
    grid.intercept = on_reply("CountGroups", 3, crash)
    with pytest.raises(Crash):
        grid.finish(folder)
    for at, lost in enumerate((grid.state("b") / "privacy.ledger", grid.state("b"))):
        shutil.rmtree(lost)
        grid.intercept, grid.unread = Traffic(), []
        with pytest.raises(UserError, match=r"'b'.*ledger lacks the account"):
            grid.finish(grid.prepare(Path(f"run{at}"), None, *TABLE, SECURE))
        assert not releases(grid.intercept, "b")


def test_a_spent_run_is_neither_extended_nor_pruned_anew(done):
    assert not runs.reopen_to_resume(done.folder, {})
    for reopen, changes in ((runs.reopen_to_resume, {"rounds": 3}), (runs.reopen_to_prune, {})):
        with pytest.raises(UserError, match=r"privacy\.epsilon=8, is spent.*Start a new run"):
            reopen(done.folder, changes)
    assert done.folder.summary()["status"] == "completed"


def test_a_private_run_of_the_last_release_resumes_with_its_accounts():
    root = shutil.copytree(Path(__file__).parents[1] / "released/126546d", Path("old").resolve())
    (config := root / "private/run/config.yaml").write_text(
        config.read_text().replace("/FIXTURES", str(root))
    )
    grid = SiteGrid({site: root / f"{site}.csv" for site in "abc"}, root / "private")
    grid.folders = {site: SiteFolder(root / "private/keys/sites" / site) for site in "abc"}
    grid.serve()
    before = ledger_of(grid, "a").releases
    folder = grid.finish(RunFolder.open(root / "private/run"))
    assert list(folder.summary()["stages"]) == ["global", "pruned", "finetuned"]
    after = ledger_of(grid, "a").releases
    assert after.items() > before.items()
    assert after == Account(folder.account_file).releases
    assert sum(kind == "NoisyGradient" for kind, *_ in after.values()) == 8 + 4
    assert 7.9 < folder.summary()["privacy"]["epsilon"] <= 8
