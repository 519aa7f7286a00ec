"""Sites that drop out of secure sums, and a server that asks for what it may not have."""

from dataclasses import replace
from pathlib import Path

import pytest
from flwr.app import Error, Message

from clients import handlers
from clients.node.site import SiteNode
from clients.phases import training
from fl_debias.base.errors import RunError, UserError
from fl_debias.commands import runs
from fl_debias.deployment.keys import make_node_key
from fl_debias.folders.run import RunFolder
from fl_debias.protocol.envelopes import Masking, pack
from fl_debias.protocol.scoring import OwnFigures
from fl_debias.protocol.secure import Deal
from fl_debias.protocol.training import OwnUpdate
from strategies.federation import flower
from strategies.session import Session
from tests.support.grid import Crash
from tests.support.runs import same, weights
from tests.support.secure import SECURE, TINY, Traffic, hospitals

TRAINING = *TINY[:4], "bise.enabled=false", "dbe.enabled=false"


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(flower, "REJOIN_SECONDS", 0)
    monkeypatch.setattr(runs, "serving_coordinator", lambda config: None)


def in_round_two(**fates):
    """Each site's fate is the step at which it is lost: Deal, Train or Unmask."""
    rounds = {}

    def meddle(seen, message, reply):
        kind, nonce = seen.order.kind, getattr(seen.order.masking or seen.asked, "nonce", None)
        if kind == "Train":
            rounds[nonce] = seen.asked.round
        is_due = rounds.get(nonce) == 2 or (kind == "Deal" and list(rounds.values()) == [1])
        if is_due and fates.get(seen.names[0]) == kind:
            return Message(Error(0, "it was killed."), reply_to=message)
        return reply

    return meddle


def five_sites(meddle, *settings):
    grid = hospitals("abcde")
    grid.intercept = traffic = Traffic(meddle)
    return grid, grid.prepare(Path("run"), None, *(settings or TRAINING), SECURE), traffic


def plain_twin():
    grid = hospitals("abcde", "twin-state")
    return weights(grid.finish(grid.prepare(Path("twin"), None, *TRAINING, "privacy.secure=false")))


def losing(*sites):
    """The weights of a run whose second round lacks these sites."""
    grid = hospitals("abcde")  # the same state, and so the same secrets
    grid.intercept = Traffic(in_round_two(**dict.fromkeys(sites, "Deal")))
    return weights(grid.finish(grid.prepare(Path("twin"), None, *TRAINING, SECURE)))


def assert_one_sum_each(traffic):
    groups = traffic.groups().values()
    assert max(map(len, groups)) == 1
    assert min(len(group) for each in groups for group in each) >= 3
    assert traffic.exposed() == set()


@pytest.mark.parametrize(
    "fates", [{"a": "Deal", "e": "Train"}, {"b": "Train", "c": "Unmask"}, {"a": "Unmask"}], ids=str
)
def test_a_run_goes_on_with_the_same_weights_at_whichever_step_sites_are_lost(fates):
    grid, folder, traffic = five_sites(in_round_two(**fates))
    missing = [site for site, step in fates.items() if step != "Unmask"]
    assert same(weights(grid.finish(folder)), losing(*missing) if missing else plain_twin())
    assert folder.absences().keys() == fates.keys()
    assert_one_sum_each(traffic)


def test_a_sum_that_could_not_be_unmasked_is_finished_on_resume_by_other_sites():
    grid, folder, traffic = five_sites(in_round_two(a="Train", b="Unmask", c="Unmask"))
    with pytest.raises(RunError, match="too few replies"):
        grid.finish(folder)
    traffic.meddle, grid.away = in_round_two(), {"e"}
    assert same(weights(grid.finish(folder)), losing("a"))
    assert_one_sum_each(traffic)


def crash_before_checkpoint(monkeypatch, grid, folder, phase, round_):
    run_rounds = Session.run_rounds

    def crashing(self, name, rounds, start, advance):
        def advance_and_crash(now, what):
            metrics = advance(now, what)
            if (name, now.round) == (phase, round_):
                raise Crash
            return metrics

        return run_rounds(self, name, rounds, start, advance_and_crash)

    with monkeypatch.context() as patch:
        patch.setattr(Session, "run_rounds", crashing)
        with pytest.raises(Crash):
            grid.finish(folder)


def test_a_resumed_search_asks_nobody_else_for_a_sum_that_it_had(monkeypatch):
    grid, folder, traffic = five_sites(in_round_two(), *TINY, "bise.bias_labels=false")
    crash_before_checkpoint(monkeypatch, grid, folder, "search", 2)
    grid.away.add("d")
    assert grid.finish(folder).summary()["status"] == "completed"
    steps = [s.asked.round for s in traffic if s.order.kind == "MaskGradient" and s.names == ["a"]]
    assert steps == [1, 2]
    assert_one_sum_each(traffic)


def test_sites_refuse_a_second_sum_even_if_the_server_forgot_the_first(monkeypatch):
    grid, folder, traffic = five_sites(in_round_two())
    crash_before_checkpoint(monkeypatch, grid, folder, "train", 2)
    for path in (folder.path / "secure").glob("*/**/*.*"):
        path.unlink()
    grid.away.add("d")
    with pytest.raises(RunError, match="joined this sum with other clients"):
        grid.finish(folder)
    assert_one_sum_each(traffic)


def test_a_late_reply_to_a_sum_of_all_binds_the_request_to_all():
    grid, folder, traffic = five_sites(in_round_two(c="Train"), *TRAINING, "quorum=1")
    with pytest.raises(RunError, match="too few replies"):
        grid.finish(folder)
    runs.reopen_to_resume(folder, {"quorum": 0.5})
    traffic.meddle, grid.away = in_round_two(), {"c"}
    with pytest.raises(RunError, match=r"needs the same clients as before.*lacks c"):
        grid.finish(folder)
    grid.away.clear()
    assert same(weights(grid.finish(folder)), plain_twin())
    assert_one_sum_each(traffic)


def test_a_site_that_missed_a_stage_gets_its_model_and_sends_nothing():
    def lose(seen, message, reply):
        is_lost = (seen.order.kind, seen.names) == ("Score", ["e"])
        return Message(Error(0, "it was killed."), reply_to=message) if is_lost else reply

    grid, folder, traffic = five_sites(lose)
    counts, sent = grid.finish(folder).result("global")["counts"], len(traffic)
    own = RunFolder(grid.state("e") / folder.identity())
    (own.models / "global.safetensors").unlink()
    traffic.meddle = in_round_two()
    assert runs.reopen_to_resume(folder, {})
    assert grid.finish(folder).result("global")["counts"] == counts
    assert same(weights(own), weights(folder))
    assert not any(seen.reply.tensors for seen in traffic[sent:])
    assert "is not in its figures" in " ".join(folder.summary()["warnings"])
    assert not runs.reopen_to_resume(folder, {})


def test_a_site_checks_its_own_reply_and_declines(monkeypatch):
    def overweight(client, request):
        sums = training.train(client, request)
        is_odd = client.name == "b" and request.round == 2
        return replace(sums, model=replace(sums.model, share=2.0)) if is_odd else sums

    monkeypatch.setitem(handlers.HANDLERS, "Train", (handlers.HANDLERS["Train"][0], overweight))
    grid, folder, _ = five_sites(in_round_two())
    assert "claims more weight" in grid.finish(folder).absences()["b"]["cause"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda b: (b.key.unlink(), make_node_key(b.key)), "offered for 'b' does not match"),
        (lambda b: b.peers_file.unlink(), r"'b'.*Repeat `fl-debias deploy`"),
    ],
)
def test_a_wrong_key_is_named_before_anything_of_the_data_leaves(spoil, cause):
    grid = hospitals()
    spoil(grid.folders["b"])
    grid.intercept = traffic = Traffic()
    with pytest.raises(UserError, match=cause):
        grid.finish(grid.prepare(Path("run"), None, *TRAINING, SECURE))
    assert {s.order.kind for s in traffic if s.reply.answers or s.reply.tensors} == {"OfferKey"}


def test_a_site_answers_no_order_that_would_expose_it():
    grid, folder, traffic = five_sites(in_round_two())
    grid.finish(folder)
    node, last = SiteNode(grid.configs[500]), {seen.order.kind: seen for seen in traffic}
    score, unmask, count = last["Score"].order, last["Unmask"].asked, last["CountGroups"].order

    def asking(question):
        return replace(score, kind=type(question).__name__, fields=pack(question)[0], masking=None)

    def among(*names, crowds=("abcde",)):
        return replace(count, masking=Masking("1", list(names), {}, [*map(list, crowds)]))

    stranger = score.briefing.keys | {"z": score.briefing.keys["b"]}
    for order, cause in (
        (asking(OwnFigures("global", 2)), "does not answer OwnFigures"),
        (asking(OwnUpdate({}, {})), "does not answer OwnUpdate"),
        (replace(count, masking=None), "without masks"),
        (count, "used these masks before"),
        (score, "does not hold the secrets"),
        (among("a", "b"), "a sum over 2 clients"),
        (among("a", "b", "b"), "names one twice"),
        (among(*"abcd"), "with other clients"),
        (among(*"abcd", crowds=("abcd", "e")), "not in crowds of 3"),
        (among(*"abcd", crowds=("abcd",)), "not in crowds of 3"),
        (replace(count, briefing=replace(count.briefing, keys=stranger)), "'z', which is not in"),
        (asking(replace(unmask, clients=list("abcd"))), "other clients than those in the sum"),
        (asking(Deal("1", list("abcde"), 2)), "among only 2"),
    ):
        reply = handlers.answer(node, order, ["a"])
        assert cause in reply.failures["a"].cause
        assert (reply.answers, reply.tensors) == ({}, {})
