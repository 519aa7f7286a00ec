"""Each algorithm against NumPy, on a model small enough to differentiate numerically."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from bise_pruning.samples import Samples
from clients.local.learner import Learner
from fl_debias import Algorithm, Plugin, ServerPlugin, load_model
from fl_debias.algorithms.base import Update
from fl_debias.algorithms.fedadam import FedAdamSettings, ServerAdam
from fl_debias.algorithms.fedavgm import ServerMomentum
from fl_debias.algorithms.fedgen import NOISE, FedGenSettings, GeneratorTraining
from fl_debias.algorithms.registry import ALGORITHMS
from fl_debias.base import seeds, storage
from fl_debias.base.tensors import prefixed, section
from fl_debias.config.layers import presets, read_overrides
from fl_debias.config.resolve import resolve
from fl_debias.folders.checkpoints import Checkpoints
from fl_debias.models.build import build_model
from fl_debias.models.split import SplitModel
from fl_debias.preflight import survey
from strategies.plugins import ServerPlugins
from tests.support.grid import LocalGrid
from tests.support.runs import TRAINING_ONLY, prepare, private_state, run, same, weights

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


def test_outside_the_papers_presets_a_client_reports_its_exact_mean():
    for name in presets():
        if (dbe := resolve(name, {}).dbe).enabled:
            assert (dbe.client_mean == "running") == name.startswith("dbe-paper"), name


class Sizes(Plugin):
    def finish(self, model, samples):
        is_largest = len(samples) > 450
        return {"rows": torch.tensor(len(samples))} | (
            {"large": torch.ones(1)} if is_largest else {}
        )


class MeanSize(ServerPlugin):
    warms_up = True

    def report_shapes(self):
        return {"rows": (), "large": (1,), "never": (2,)}

    def next_state(self, state, mean):
        return state or mean.report


class WarmsUp(Algorithm):
    def plugins(self, model):
        return {"sizes": Sizes()}

    def server_plugins(self, model):
        return {"sizes": MeanSize()}


def test_any_plug_in_can_warm_up_and_gets_means_weighted_by_size(tmp_path, monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "warms-up", WarmsUp)
    folder = run(tmp_path, *TRAINING_ONLY, "rounds=1", "algorithm.name=warms-up")
    rows = np.array([own[0] for own in storage.read_json(folder.roster_file)["sizes"].values()])
    assert 0 < (rows > 450).sum() < 3
    state, _ = storage.read_tensors(next((folder.checkpoints / "warm-up").iterdir()))
    expected = {"rows": rows @ rows / rows.sum(), "large": [1.0]}
    torch.testing.assert_close(section("plugins/sizes", state), tensors(expected))
    assert state["plugins/dbe/mean"].any()


def test_fedprox():
    expected = GLOBAL
    for _ in range(2):
        expected = descend(expected, lambda w: plain(w) + 1.5 / 2 * distance(w))
    assert_equal(local_round("algorithm.name=fedprox algorithm.mu=1.5 train.epochs=2")[0], expected)


def test_fedavgm_adds_the_last_change_again_and_only_averages_buffers():
    model = SplitModel(nn.BatchNorm1d(1, affine=False), nn.Linear(1, 1, bias=False))
    server, state, weight = ServerMomentum(model, 0.5), {}, 1.0
    for change, expected in ((0.4, 1.4), (-0.3, 1.3), (0.0, 1.25)):
        before = tensors({HEAD: [[weight]], "extractor.running_var": [1.0]})
        after = server.next_weights(state, before, {k: w + change for k, w in before.items()})
        assert_equal(after, {HEAD: [[expected]], "extractor.running_var": [1 + change]})
        weight = expected
    assert ServerPlugins.broadcast(prefixed("plugins/momentum", state)) == {}


def test_fedadam_steps_as_its_paper_says_and_only_averages_buffers():
    model = SplitModel(nn.BatchNorm1d(1, affine=False), nn.Linear(1, 1, bias=False))
    settings = FedAdamSettings(server_lr=0.1, beta1=0.5, beta2=0.75, tau=0.2)
    server, state, weight, m, v = ServerAdam(model, settings), {}, 1.0, 0.0, 0.04
    for change in (0.4, -0.3):
        before = tensors({HEAD: [[weight]], "extractor.running_var": [1.0]})
        after = server.next_weights(state, before, {k: w + change for k, w in before.items()})
        m, v = 0.5 * m + 0.5 * change, 0.75 * v + 0.25 * change**2
        weight += 0.1 * m / (v**0.5 + 0.2)
        assert_equal(after, {HEAD: [[weight]], "extractor.running_var": [1 + change]})
    assert ServerPlugins.broadcast(prefixed("plugins/adam", state)) == {}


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


def test_scaffolds_server_holds_the_mean_of_all_variates_though_only_some_take_part(tmp_path):
    settings = "algorithm.name=scaffold", "participation=0.67", "rounds=4", "data.share=0.3"
    folder = run(tmp_path, *TRAINING_ONLY, *settings)
    rows = {name: own[0] for name, own in storage.read_json(folder.roster_file)["sizes"].items()}
    key, state = "plugins/control/variate", Checkpoints(folder.checkpoints / "train").latest().state
    mean = sum(private_state(folder, name)[key] * n for name, n in rows.items()) / sum(
        rows.values()
    )
    assert mean.norm() > 0.1
    torch.testing.assert_close(state[key], mean)


def partly_frozen(shape, classes):
    stem = nn.Sequential(nn.Linear(192, 16), nn.BatchNorm1d(16)).requires_grad_(False)
    body = nn.Sequential(nn.Flatten(), stem, nn.ReLU(), nn.Linear(16, 16), nn.ReLU())
    body.register_buffer("constants", torch.tensor([1e-20, 1 / 3, 1e12, -torch.inf]))
    return nn.Sequential(body, nn.Linear(16, classes))


@pytest.mark.parametrize("name", ["fedavg", "fedavgm", "fedadam", "scaffold", "fedrep", "ditto"])
def test_frozen_layers_and_constant_buffers_keep_their_values(tmp_path, name):
    settings = [word for word in TRAINING_ONLY if not word.startswith(("model.", "bise."))]
    own = f"model.name={__name__}:partly_frozen", f"algorithm.name={name}", "train.weight_decay=0.1"
    folder = run(
        tmp_path, *settings, *own, "data.share=0.3", *["bise.enabled=false"] * (name != "fedrep")
    )
    start = build_model(folder.config().model, survey(folder.config()).schema, 0).state_dict()
    end = load_model(tmp_path, client="0").state_dict()
    changed = {
        key.removeprefix("extractor.body.") for key in end if not torch.equal(start[key], end[key])
    }
    assert changed == {"0.3.weight", "0.3.bias", "head.weight", "head.bias"}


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


def test_fedgen_on_the_server_follows_the_mean_head():
    server, head = GeneratorTraining(nn.Linear(4, 2), FedGenSettings()), tensors(GLOBAL)[HEAD]
    mean = Update(4, {HEAD: head / 2}, {"frequencies": torch.tensor([0.75, 0.25])})
    state = server.next_state(server.initial_state(), mean)
    assert state["frequencies"].tolist() == [0.75, 0.25]
    server.generator.load_state_dict(section("generator", state))
    generated, labels = server.generator(torch.ones(2), 100, None)
    assert torch.equal((generated @ head.T).argmax(1), labels)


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


@pytest.fixture(scope="module")
def fedavg(tmp_path_factory):
    return weights(run(tmp_path_factory.mktemp("fedavg"), *TRAINING_ONLY, "dbe.enabled=false"))


@pytest.mark.parametrize(
    ("settings", "term"),
    [
        ("algorithm.name=fedprox dbe.enabled=false", "algorithm.mu"),
        ("algorithm.name=moon dbe.enabled=false", "algorithm.mu"),
        ("algorithm.name=fedgen dbe.enabled=false", "algorithm.mu"),
        ("dbe.prbm=false", "dbe.kappa"),
    ],
)
def test_with_its_term_at_zero_an_algorithm_is_exactly_fedavg(fedavg, tmp_path, settings, term):
    assert same(
        weights(run(tmp_path / "off", *TRAINING_ONLY, *settings.split(), f"{term}=0")), fedavg
    )
    assert not same(
        weights(run(tmp_path / "on", *TRAINING_ONLY, *settings.split(), f"{term}=1")), fedavg
    )


@pytest.mark.parametrize(
    "settings", ["algorithm.name=ditto", "dbe.enabled=false calibration.enabled=true"]
)
def test_personalisation_leaves_the_global_model_as_fedavgs(fedavg, tmp_path, settings):
    assert same(weights(run(tmp_path, *TRAINING_ONLY, *settings.split())), fedavg)


def test_a_kept_optimiser_makes_rounds_equal_to_epochs(tmp_path):
    common = (
        *TRAINING_ONLY,
        "clients=1",
        "dbe.enabled=false",
        "train.batch_size=5000",
        "train.optimizer=adam",
        "train.lr=1e-3",
    )
    epochs = weights(run(tmp_path / "epochs", *common, "rounds=1", "train.epochs=3"))
    kept = weights(run(tmp_path / "kept", *common, "train.keep_optimizer=true"))
    fresh = weights(run(tmp_path / "fresh", *common))
    assert (
        (kept[HEAD] - epochs[HEAD]).abs().max()
        < 1e-5
        < 1e-3
        < (fresh[HEAD] - epochs[HEAD]).abs().max()
    )


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name != "fedavg"])
def test_an_algorithm_gives_the_same_through_flowers_messages(tmp_path, name):
    settings = *TRAINING_ONLY, "rounds=2", "data.share=0.3", f"algorithm.name={name}"
    inline = run(tmp_path / "inline", *settings)
    sent = LocalGrid(2).finish(prepare(tmp_path / "sent", *settings))
    assert same(weights(sent), weights(inline))
    assert sent.summary()["stages"] == inline.summary()["stages"]


def test_berts_rate_falls_in_a_line_from_epoch_to_epoch():
    train = resolve("bise-paper-civilcomments", {}).train
    rates = [train.rate(round_, 10) for round_ in (1, 2, 10)]
    assert rates == pytest.approx([1e-5, 9e-6, 1e-6])
