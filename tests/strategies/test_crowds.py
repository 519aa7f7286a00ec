"""Two secure sums over different sites do not differ by one site's table."""

from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import Error, Message

from clients.phases import crowds
from fl_debias.base import storage
from fl_debias.commands import runs
from fl_debias.config.layers import read_overrides
from fl_debias.config.resolve import resolve
from fl_debias.data.dataset import Column, Dataset
from fl_debias.folders.run import RunFolder
from fl_debias.preflight import with_sites
from fl_debias.protocol.training import Train
from strategies.federation import flower
from strategies.federation.federation import Federation
from tests.support.runs import run, same, weights
from tests.support.secure import SECURE, TINY, Traffic, hospitals

TRAINING = *TINY[:3], "bise.enabled=false", "dbe.enabled=false", SECURE


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(flower, "REJOIN_SECONDS", 0)
    monkeypatch.setattr(runs, "serving_coordinator", lambda config: None)


@pytest.fixture
def tables(monkeypatch):
    """The test rows by group that the coordinator reads in training, by the sites behind them."""
    seen, total = {}, Federation.total

    def watching(self, request, *args):
        sums, heard = found = total(self, request, *args)
        if isinstance(request, Train) and request.scores:
            seen.setdefault("".join(sorted(heard)), []).append(sums.test[1])
        return found

    monkeypatch.setattr(Federation, "total", watching)
    return seen


def roster(folder):
    return storage.read_json(folder.roster_file)


def assert_hidden(with_it, without, rows):
    """The difference holds the site's `rows`, and some of the others'."""
    difference = with_it - without
    assert (difference >= 0).all()
    assert rows < difference.sum() < with_it.sum() * 0.75


def lose_from_round_three(grid, site):
    def meddle(seen, message, reply):
        if seen.order.kind == "Train" and seen.asked.round == 3 and seen.names == [site]:
            grid.away.add(site)
            return Message(Error(0, "it was killed."), reply_to=message)
        return reply

    return Traffic(meddle)


def test_a_run_survives_a_lost_site_and_does_not_show_its_table(tables):
    grid = hospitals("abcd")
    grid.intercept = lose_from_round_three(grid, "d")
    settings = *TINY[:3], *TINY[4:], "rounds=4", "bise.bias_labels=false", SECURE
    summary = grid.finish(folder := grid.prepare(Path("run"), None, *settings)).summary()
    assert summary["status"] == "completed"
    assert summary["stages"].keys() >= {"global", "pruned", "finetuned"}
    assert "withheld a random part" in " ".join(folder.notes())
    assert_hidden(tables["abcd"][0], tables["abc"][0], roster(folder)["sizes"]["d"][2])
    assert torch.equal(*tables["abc"]), "fresh draws could be averaged"


def test_a_second_run_on_other_sites_does_not_show_a_table_either(tables):
    grid = hospitals("abcd")

    def finish(out, *sites):
        grid.away = set("abcd") - set(sites)
        config = resolve(None, read_overrides([*TRAINING, "rounds=2"]) | {"sites": list(sites)})
        return grid.finish(RunFolder.create(Path(out), with_sites(config)))

    first, second = finish("first", *"abcd"), finish("second", *"abc")
    sizes = roster(first)["sizes"]["d"]
    assert_hidden(*(torch.tensor(roster(own)["counts"]) for own in (first, second)), sizes[0])
    assert_hidden(tables["abcd"][0], tables["abc"][0], sizes[2])
    assert roster(finish("third", *"abc")) == roster(second)
    assert same(weights(finish("fourth", *"abcd")), weights(first))

    for site in "abc":
        (grid.state(site) / "crowds.json").unlink()
    assert np.sum(roster(finish("fifth", *"abc"))["counts"]) == (
        np.sum(roster(first)["counts"]) - sizes[0]
    )


def test_sampled_clients_withhold_rows_and_late_ones_need_not(tables):
    settings = "data.path=a.csv", *TRAINING, "clients=6", "rounds=3", "analysis=false"
    hospitals("a")
    late = run(Path("late"), *settings, "late_clients=3", "partition.kind=iid", preset=None)
    assert "withheld" not in " ".join(late.notes())
    sampled = run(Path("run"), *settings, "participation=0.8", "partition.kind=iid", preset=None)
    assert "withheld" in " ".join(sampled.notes())


def test_what_is_withheld_hides_a_large_site_too():
    """With one known rate, the others' rows could be scaled back up."""
    dataset = Dataset(None, Column(["no", "yes"], np.arange(20_000) % 2))
    kept = np.array([~crowds._withheld(dataset, bytes([site]), 4) for site in range(200)])
    guesses = kept[:, ::2].sum(1).reshape(-1, 4).sum(1) / kept.mean()
    assert kept.mean() == pytest.approx(0.75, abs=0.02)
    assert guesses.std() / 10_000 == pytest.approx(1 / 3, abs=0.12)
