"""What each algorithm does on a client, against NumPy."""

import numpy as np
import pytest
import torch
from torch import nn

from fl_debias.algorithms.fedgen import NOISE, FedGenSettings, GeneratorTraining
from fl_debias.base.tensors import prefixed
from tests.fl_debias.algorithms.toy import (
    BODY,
    GLOBAL,
    HEAD,
    LR,
    MEAN,
    OFFSET,
    OTHER,
    PRBM,
    RNG,
    assert_equal,
    descend,
    distance,
    entropy,
    features,
    local_round,
    plain,
    tensors,
)


def test_fedavg():
    shared, private, reports = local_round("")
    assert_equal(shared, descend(GLOBAL, plain))
    assert private == reports == {}


@pytest.mark.parametrize(("form", "scale"), [("mse", 0.5 / 4), ("squared-norm", 1)])
def test_two_dbe_steps(form, scale):
    expected, running = GLOBAL | {PRBM: OFFSET}, np.zeros(4)
    for _ in range(2):

        def mean(w, earlier=running):
            return 0.75 * earlier + 0.25 * features(w).mean(0)

        running = mean(expected)
        expected = descend(
            expected, lambda w, mean=mean: plain(w) + 2 * scale * ((mean(w) - MEAN) ** 2).sum()
        )

    settings = f"dbe.enabled=true dbe.kappa=2 dbe.momentum=0.25 dbe.distance={form} train.epochs=2"
    shared, private, reports = local_round(
        f"{settings} dbe.consensus=every-round dbe.client_mean=running",
        {PRBM: OFFSET},
        tensors({"dbe/mean": MEAN}),
    )
    assert_equal(shared | private, expected)
    assert list(private) == [PRBM]
    assert_equal(reports, {"dbe/mean": running})


def test_each_half_of_dbe_has_its_own_switch():
    shared, private, _ = local_round("dbe.enabled=true dbe.mean_regularization=false")
    assert_equal(shared | private, descend(GLOBAL | {PRBM: np.zeros(4)}, plain))
    shared, private, reports = local_round(
        "dbe.enabled=true dbe.prbm=false dbe.kappa=8", {}, tensors({"dbe/mean": MEAN})
    )
    assert_equal(
        shared, descend(GLOBAL, lambda w: plain(w) + ((features(w).mean(0) - MEAN) ** 2).sum())
    )
    assert private == reports == {}


@pytest.mark.parametrize("kind", ["running", "exact"])
def test_the_warm_up_is_one_plain_epoch(kind):
    *_, reports = local_round(
        f"dbe.enabled=true dbe.client_mean={kind} train.epochs=3", warms_up=True
    )
    seen_by = GLOBAL if kind == "running" else descend(GLOBAL, plain)
    assert_equal(reports, {"dbe/mean": features(seen_by).mean(0)})


def test_fedprox():
    expected = GLOBAL
    for _ in range(2):
        expected = descend(expected, lambda w: plain(w) + 1.5 / 2 * distance(w))
    assert_equal(local_round("algorithm.name=fedprox algorithm.mu=1.5 train.epochs=2")[0], expected)


def test_scaffold_on_a_client():
    def flat(w):
        return np.concatenate([w[BODY].ravel(), w[HEAD].ravel()])

    own, everyone, expected = RNG.normal(size=20), RNG.normal(size=20), GLOBAL
    for _ in range(2):
        expected = descend(expected, lambda w: plain(w) + flat(w) @ (everyone - own))
    variate = own - everyone + (flat(GLOBAL) - flat(expected)) / (2 * LR)  # the paper's option II
    shared, private, reports = local_round(
        "algorithm.name=scaffold train.epochs=2",
        {"plugins/control/variate": own},
        tensors({"control/variate": everyone}),
    )
    assert_equal(shared, expected)
    assert_equal(
        private | reports, {"plugins/control/variate": variate, "control/change": variate - own}
    )


def test_moon():
    def cosine(a, b):
        return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)

    def loss(w):
        pair = np.stack([cosine(features(w), features(v)) for v in (GLOBAL, OTHER)], axis=1)
        return plain(w) + 2 * entropy(pair / 0.5, np.zeros(5, int))

    previous = "plugins/contrastive/previous.weight"
    shared, private, _ = local_round(
        "algorithm.name=moon algorithm.mu=2 algorithm.temperature=0.5", {previous: OTHER[BODY]}
    )
    assert_equal(shared, descend(GLOBAL, loss))
    assert torch.equal(private[previous], shared[BODY])


def test_fedgen_on_a_client():
    # A generator that ignores its noise, and a federation that has only label 1.
    state = GeneratorTraining(nn.Linear(4, 2), FedGenSettings()).initial_state()
    state["generator/layers.0.weight"][:, :NOISE] = 0
    first, shift, second, last = (t.double().numpy() for t in state.values())
    generated = second @ np.maximum(first[:, NOISE + 1] + shift, 0) + last
    broadcast = prefixed("fedgen", state | {"frequencies": torch.tensor([0.0, 1.0])})

    shared, _, reports = local_round("algorithm.name=fedgen algorithm.mu=3", {}, broadcast)
    assert_equal(
        shared, descend(GLOBAL, lambda w: plain(w) + 3 * entropy(generated[None] @ w[HEAD].T, [1]))
    )
    assert_equal(reports, {"fedgen/frequencies": np.array([0.4, 0.6])})


def test_fedper():
    shared, private, _ = local_round("algorithm.name=fedper", {f"model/{HEAD}": OTHER[HEAD]})
    expected = descend(GLOBAL | {HEAD: OTHER[HEAD]}, plain)
    assert_equal(shared, {BODY: expected[BODY]})
    assert_equal(private, {f"model/{HEAD}": expected[HEAD]})


def test_fedrep():
    shared, private, _ = local_round("algorithm.name=fedrep")
    expected = descend(descend(GLOBAL, plain, [HEAD]), plain, [BODY])
    assert_equal(shared, {BODY: expected[BODY]})
    assert_equal(private, {f"model/{HEAD}": expected[HEAD]})


def test_ditto():
    def stored(w):
        return {f"plugins/personal/model.{name}": value for name, value in w.items()}

    shared, private, _ = local_round("algorithm.name=ditto algorithm.mu=0.8", stored(OTHER))
    assert_equal(shared, descend(GLOBAL, plain))
    assert_equal(private, stored(descend(OTHER, lambda w: plain(w) + 0.4 * distance(w))))


def test_local():
    shared, private, _ = local_round("algorithm.name=local", prefixed("model", OTHER))
    assert shared == {}
    assert_equal(private, prefixed("model", descend(OTHER, plain)))
