"""A model small enough to differentiate numerically, in NumPy and in the client code."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from bise_pruning.samples.indexed import Samples
from clients.local.learner import Learner
from fl_debias.base import seeds
from fl_debias.config.layers import read_overrides
from fl_debias.config.resolve import resolve
from fl_debias.models.split import SplitModel

RNG = np.random.default_rng(0)
X, Y, LR = RNG.normal(size=(5, 3)), np.array([0, 1, 1, 0, 1]), 0.3
BODY, HEAD, PRBM = "extractor.weight", "head.weight", "plugins/dbe/prbm"


def random_weights():
    return {BODY: RNG.normal(size=(4, 3)) / 2, HEAD: RNG.normal(size=(2, 4)) / 2}


GLOBAL, OTHER, OFFSET, MEAN = (
    random_weights(),
    random_weights(),
    RNG.normal(size=4),
    RNG.normal(size=4),
)


def tensors(arrays):
    return {name: torch.tensor(array).float() for name, array in arrays.items()}


def features(w):
    return X @ w[BODY].T


def entropy(logits, labels=Y):
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(labels)), labels])


def plain(w):
    return entropy((features(w) + w.get(PRBM, 0)) @ w[HEAD].T)


def distance(w):
    return sum(((w[name] - GLOBAL[name]) ** 2).sum() for name in GLOBAL)


def descend(w, loss, only=None):
    """One step of gradient descent, by central differences."""
    after = {name: value.copy() for name, value in w.items()}
    for name in only or w:
        for index in np.ndindex(w[name].shape):
            nudge = np.zeros_like(w[name])
            nudge[index] = 1e-6
            rise = loss(w | {name: w[name] + nudge}) - loss(w | {name: w[name] - nudge})
            after[name][index] -= LR * rise / 2e-6
    return after


def local_round(settings, private=None, broadcast=None, warms_up=False):
    """The real client code: (shared weights, private state, reports) after full-batch steps."""
    recipe = f"train.lr={LR} train.momentum=0 train.clip=null train.batch_size=5 {settings}"
    model = SplitModel(nn.Linear(3, 4, bias=False), nn.Linear(4, 2, bias=False))
    train = Samples(torch.tensor(X).float().__getitem__, torch.tensor(Y), torch.empty(5, 0))
    config = resolve(
        None, read_overrides(["data.name=mnist", "dbe.enabled=false", *recipe.split()])
    )
    client = SimpleNamespace(
        name="a",
        seeded=lambda *context: seeds.seeded(0, *context),
        config=config,
        run=SimpleNamespace(skeleton=model),
        data=SimpleNamespace(train=train),
    )
    learner = Learner(client, tensors(GLOBAL), tensors(private or {}))
    if warms_up:
        _, reports = learner.plain_epoch("warm-up", 0, ["dbe"], {})
    else:
        _, reports = learner.train(1, broadcast or {})
    return *learner.shared_and_private(), reports


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, tensors(expected), atol=2e-5, rtol=0)
