"""One record moves each release by at most the length of 1 that its noise is sized for."""

from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.nn import functional

from clients import handlers
from clients.node.client import Client, Run
from clients.phases.private import gate, gradients, noise, sampling
from clients.phases.private.table import RELEASES
from fl_debias.base import seeds
from fl_debias.data.site import read_site
from fl_debias.models import small
from fl_debias.models.split import split
from fl_debias.models.wavelets import wavelet_net
from fl_debias.preflight import shards_of
from fl_debias.protocol.private.releases import NoisyGradient, NoisyMaskGradient, Release
from fl_debias.protocol.scoring import CountTestScores, Score
from tests.support.private import DEBIASING, EVERYTHING, TRAINING
from tests.support.runs import run
from tests.support.secure import Traffic, hospitals

SPLITS = "train", "validation", "test"


def last_of_each(traffic):
    """The last release of each kind, for the first stage and a later one. All rows are drawn."""
    found = {}
    for seen in traffic:
        if isinstance(asked := seen.asked, Release):
            if hasattr(asked, "rate"):
                asked = replace(asked, rate=1.0, chances=torch.ones_like(asked.chances))
            found[seen.order.kind, getattr(asked, "stage", None) != "global"] = asked
            briefing = seen.order.briefing
    return briefing, list(found.values())


def magnified(request, factor):
    """The server may send any weights, even some that overflow."""
    names = [name for name in ("model", "trained", "masks") if hasattr(request, name)]
    return replace(
        request,
        **{
            name: {k: v * factor if "weight" in k else v for k, v in getattr(request, name).items()}
            for name in names
        },
    )


def distance(one, other, request, scoring=None):
    """Of two clients' replies without noise. Their rows get the same gates, by position."""

    def reply(client, asked):
        return gate.bounded(client, asked, handlers.HANDLERS[type(asked).__name__][1])

    def answer(client):
        if isinstance(request, CountTestScores):  # it counts the answers that scoring kept
            reply(client, scoring)
        return reply(client, request)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(noise, "unseeded", lambda: seeds.seeded(0))
        first, second = answer(one), answer(other)
    return float(torch.cat([(first[k] - second[k]).flatten() for k in first]).norm())


def assert_bounded(one, other, requests, factor):
    """Returns each request's distance."""
    sizes = [len(getattr(other.shard, s)) - len(getattr(one.shard, s)) for s in SPLITS]
    assert sorted(sizes) == [0, 0, 1]
    scoring = {own.stage: own for own in requests if isinstance(own, Score)}
    found = [
        distance(one, other, magnified(own, factor), scoring.get(getattr(own, "stage", None)))
        for own in requests
    ]
    for request, moved in zip(requests, found, strict=True):
        assert moved <= (1 + 1e-9 if SPLITS[sizes.index(1)] in request.reads else 0), request
    return found


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """What a run asked of a real site, and that site with any rows in its file."""
    with chdir(folder := tmp_path_factory.mktemp("table")):
        grid = hospitals()
        grid.intercept = traffic = Traffic()
        how = "bise.gates=hard", "dbe.kappa=50", "train.clip=0.01"
        finished = grid.finish(grid.prepare(Path("run"), None, *EVERYTHING, *how))
    briefing, requests = last_of_each(traffic)
    state = Run(briefing, grid.state("a") / finished.identity() / "clients")

    def site(rows):
        rows.to_csv(path := folder / f"{len(rows)}.csv", index=False)
        client = Client(state, "a", read_site(state.config.data, path, folder, 0, "a"))
        (account,) = (grid.state("a") / "privacy.ledger").glob("*.json")  # for DBE's pull
        client.__class__ = type("Site", (Client,), {"account_file": account})
        return client

    rows = pd.read_csv(folder / "a.csv")
    return SimpleNamespace(requests=requests, rows=rows, site=site, whole=site(rows))


def with_record(table, record, at=0):
    rows, record = table.rows, pd.DataFrame([record | {"patient_id": "new"}])
    return table.site(pd.concat([rows[:at], record, rows[at:]]))


ODD = {"weight": 1e30, "visits": None, "ward": "new", "sex": "M", "outcome": "Yes"}
RECORDS = st.fixed_dictionaries(
    {
        "weight": st.floats(-1e30, 1e30) | st.floats(30, 150) | st.none(),
        "visits": st.integers(-9, 10**9),
        "ward": st.sampled_from(["ear, nose", "only this one", None]),
        "sex": st.sampled_from("FM"),
        "outcome": st.sampled_from(["Yes", "No"]),
    }
)
FACTORS = st.sampled_from([1, 30, 1e12, 1e-20])


def test_the_run_asks_for_every_kind_of_release(table):
    others = {"Histograms", "CountGroups", "Score", "CountTestScores", "CountTrainingScores"}
    kinds = {type(request).__name__ for request in table.requests}
    assert kinds == others | {kind.__name__ for kind in RELEASES}


@settings(max_examples=12)
@given(RECORDS, st.integers(0, 150), FACTORS)
@example(ODD, 0, 1)
def test_any_row_added_to_a_sites_file(table, record, at, factor):
    assert_bounded(table.whole, with_record(table, record, at), table.requests, factor)


def test_a_person_with_many_rows_counts_as_one(table):
    visits = pd.DataFrame([ODD | {"patient_id": "new", "weight": 60 + at} for at in range(20)])
    often = table.site(pd.concat([visits[:9], table.rows, visits[9:]]))
    assert_bounded(table.whole, often, table.requests, 30)


def test_a_copy_of_a_row_is_one_more_row(table):
    for at in range(3):
        twin = with_record(table, dict(table.rows.iloc[at]))
        assert_bounded(table.whole, twin, table.requests, 1)


def test_removed_rows_come_close_to_the_bound(table):
    found = []
    for rows in (getattr(table.whole.shard, name) for name in SPLITS):
        fewer = table.site(table.rows.drop(rows[0]))
        # Under large weights, a row that is answered rightly has no gradient.
        found += [assert_bounded(fewer, table.whole, table.requests, by) for by in (1, 30)]
    assert np.max(found, 0).min() > 0.85


def test_the_bound_is_missed_without_clipping(table, monkeypatch):
    monkeypatch.setattr(gradients, "clipping", lambda squares, bound: squares * 0 + 1 / bound)
    fewer = table.site(table.rows.drop(table.whole.shard.train[0]))
    steps = [request for request in table.requests if isinstance(request, NoisyGradient)]
    assert min(distance(fewer, table.whole, request) for request in steps) > 2


class Branching(nn.Module):
    """vmap cannot follow it, and two of its layers share their weights."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4)
        self.one, self.twin, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 10)
        self.twin.weight = self.one.weight

    def forward(self, x):
        x = x if bool(x.isfinite().all()) else x.nan_to_num()
        return self.head(self.twin(self.one(self.norm(self.first(x)).mean((2, 3))).tanh()))


def branching(shape, classes):
    return Branching()


@pytest.fixture(scope="module", params=["wavelets", "own", "array"])
def images(request, tmp_path_factory):
    folder, traffic = tmp_path_factory.mktemp("images"), Traffic()
    how = [*TRAINING, "clients=2", "privacy.sampling=0.02", "dbe.kappa=50", "train.clip=0.01"]
    if request.param == "array":
        rng = np.random.default_rng(0)
        np.savez(folder / "x.npz", x=rng.normal(9, 3, (90, 2, 8, 8)), y=rng.integers(3, size=90))
        how += [f"data.path={folder / 'x.npz'}", "model.name=compact", "model.width=0.1"]
    elif request.param == "own":
        how += [f"model.name={__name__}:branching", "bise.enabled=false"]
    else:
        how += [*DEBIASING, "model.width=0.1", "train.augment=flip"]
    config = run(folder / "run", *how, preset=None, intercept=traffic).config()
    briefing, requests = last_of_each(traffic)
    state = Run(briefing, Path(briefing.state_root))
    return state, shards_of(config)["0"], requests


@settings(max_examples=4)
@given(st.randoms(use_true_random=False), st.sampled_from(SPLITS[::2]), FACTORS)
def test_any_image_removed(images, random, name, factor):
    state, shard, requests = images
    rows = {s: np.array(random.sample(getattr(shard, s).tolist(), 2)) for s in SPLITS}
    more = replace(shard, **rows)
    fewer = replace(more, **{name: rows[name][:-1]})
    assert_bounded(Client(state, "0", fewer), Client(state, "0", more), requests, factor)


@pytest.mark.parametrize(
    "build",
    [
        lambda: small.compact([3, 20, 20], 10, 0.1),
        lambda: wavelet_net([3, 20, 20], 10, 0.1),
        lambda: small.mlp([3, 20, 20], 10, 0.1, 2),
        lambda: split(nn.Sequential(*small.compact([3, 20, 20], 10, 0.1).children()), INPUTS),
        lambda: split(Branching(), INPUTS),
    ],
)
def test_every_way_gives_the_sum_of_each_records_clipped_gradient(build):
    model, labels = build().eval(), torch.arange(len(INPUTS))
    names, weights = zip(*model.named_parameters(), strict=True)
    each = [
        torch.autograd.grad(functional.cross_entropy(model(x[None]), y[None]), weights)
        for x, y in zip(INPUTS, labels, strict=True)
    ]
    lengths = torch.stack([torch.cat([g.flatten() for g in own]).norm() for own in each])
    bound = float(lengths.median())

    def loss(logits, features, labels):
        return functional.cross_entropy(logits, labels, reduction="none")

    sums, _ = gradients.clipped_sum(model, list(names), bound, loss, INPUTS, labels)
    for at, name in enumerate(names):
        parts = (own[at] / max(length, bound) for own, length in zip(each, lengths, strict=True))
        torch.testing.assert_close(sums[name], sum(parts), rtol=1e-3, atol=1e-4)


INPUTS = torch.randn(5, 3, 20, 20, generator=torch.Generator().manual_seed(0))


def test_no_chance_that_the_server_sends_exceeds_the_accounted_rate(table):
    client, chances = table.whole, torch.tensor([[50.0, 1], [0, 0.5]])
    labels, biases = client.data.train.labels, client.data.train.biases[:, 0]
    drawn, sizes = torch.zeros(2, 2), []
    for _ in range(200):
        for _, own, bias in sampling.drawn_batches(client, 0.2, chances, "none"):
            drawn.index_put_((own, bias[:, 0]), torch.tensor(1.0), accumulate=True)
            sizes.append(len(own))
    rows = 200 * torch.zeros(2, 2).index_put((labels, biases), torch.tensor(1.0), accumulate=True)
    expected = rows * 0.2 * chances.clamp(max=1)
    assert ((drawn - expected).abs() <= 6 * expected.sqrt()).all()
    assert np.var(sizes) > 0.3 * np.mean(sizes)  # each record is drawn on its own


def test_noise_is_gaussian_and_ignores_every_seed():
    draws = []
    for _ in range(2):
        with seeds.seeded(0):
            draws.append(noise.gaussian(50_000))
    assert stats.kstest(draws[0], "norm").pvalue > 1e-7
    assert abs(np.corrcoef(*draws)[0, 1]) < 0.03


def test_the_search_spends_nothing_on_probes_without_gamma(table):
    (request,) = (own for own in table.requests if isinstance(own, NoisyMaskGradient))
    for own in (request, replace(request, slopes={})):
        kinds = {part.partition("/")[0]: own.gain(part) for part in own.parts(None)}
        assert sum(gain**2 for gain in kinds.values()) == pytest.approx(1)
