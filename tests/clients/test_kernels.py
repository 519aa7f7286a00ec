"""The faster ways through the local loop give the plain way's numbers."""

import copy
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from bise_pruning.samples.indexed import Samples
from clients.local.kernels import choose, descent, linear, pooled
from clients.local.kernels.changes import model_sums
from clients.local.kernels.choose import plain_descent, scoring_forward, training_forward
from clients.local.trainer import train_phase
from fl_debias.algorithms.base import Phase, Plugin
from fl_debias.algorithms.dbe import Dbe, DbeSettings
from fl_debias.algorithms.recipe import TrainSettings
from fl_debias.base.errors import RunError
from fl_debias.data.inputs.resident import resident
from fl_debias.models.small import cnn
from fl_debias.protocol.averaging import ModelSums
from fl_debias.protocol.sums import encode

CPU = torch.device("cpu")


def block(*convolution, **options):
    return nn.Sequential(nn.Conv2d(*convolution, **options), nn.MaxPool2d(2), nn.ReLU())


def is_sparse(outputs):
    return "Pooled" in type(outputs.grad_fn).__name__


@given(*[st.integers(1, top) for top in (4, 40, 70, 5, 5, 7, 7)])
def test_the_sparse_backward_pass_equals_pytorchs(batch, ins, outs, rows, columns, down, across):
    layers = block(ins, outs, (rows, columns))
    inputs = torch.randn(batch, ins, rows + down, columns + across, requires_grad=True)
    ours, theirs = training_forward(layers, TrainSettings(), CPU)(inputs), layers(inputs)
    assert is_sparse(ours)
    torch.testing.assert_close(ours, theirs)
    operands, upstream = [inputs, *layers.parameters()], torch.randn_like(ours)
    gradients = (torch.autograd.grad(outputs, operands, upstream) for outputs in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_nan_spreads_and_inputs_of_the_wrong_shape_are_refused():
    layers, inputs = block(2, 3, 3), torch.randn(1, 2, 8, 8)
    fast = training_forward(layers, TrainSettings(), CPU)
    inputs[0, 0, 0, 0] = torch.nan
    assert torch.equal(fast(inputs).isnan(), layers(inputs).isnan())
    for shape in ((1, 3, 8, 8), (1, 2, 3, 8)):
        with pytest.raises(RuntimeError, match="do not fit"):
            fast(torch.zeros(shape))


def test_a_penalty_on_gradients_still_has_a_gradient():
    layers, inputs = block(2, 3, 3), torch.randn(2, 2, 6, 6, requires_grad=True)

    def second_order(forward):
        (slope,) = torch.autograd.grad(forward(inputs).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(layers.parameters()))

    fast = training_forward(layers, TrainSettings(), CPU)
    torch.testing.assert_close(second_order(fast), second_order(layers))


def test_other_layers_run_as_they_are():
    hooked = block(2, 4, 3)
    hooked[0].register_forward_hook(lambda *_: None)
    options = {"padding": 1}, {"stride": 2}, {"groups": 2}, {"bias": False}, {"dilation": 2}
    for layers in (hooked, *(block(2, 4, 3, **option) for option in options)):
        assert not is_sparse(
            training_forward(layers, TrainSettings(), CPU)(torch.randn(1, 2, 9, 9))
        )


def images():
    inputs = torch.randn(40, 1, 16, 16)
    return Samples(inputs.__getitem__, torch.arange(40) % 3, torch.empty(40, 0))


def change_of_weights(model, samples, **settings):
    trained = copy.deepcopy(model).placed(CPU)
    torch.manual_seed(1)
    recipe = TrainSettings(batch_size=10, augment="crop-flip", **settings)
    train_phase(Phase("train", trained, trained.parameters()), samples, recipe, 0.01, {})
    pairs = zip(trained.parameters(), model.parameters(), strict=True)
    return torch.cat([(after - before).detach().flatten() for after, before in pairs])


@pytest.mark.parametrize(
    ("settings", "tolerance", "used"),
    [
        ({}, 1e-3, "pooled_backward"),
        ({"precision": "bfloat16"}, 0.2, "autocast"),
    ],
)
def test_each_kernel_runs_and_agrees_with_plain_pytorch(settings, tolerance, used, monkeypatch):
    model, samples, calls = cnn([1, 16, 16], 3), images(), set()

    def spy(home, name):
        def call(*arguments, real=getattr(home, name), **options):  # noqa: B008
            calls.add(name)
            return real(*arguments, **options)

        monkeypatch.setattr(home, name, call)

    spy(pooled, "pooled_backward"), spy(torch, "autocast")
    plain = change_of_weights(model, samples, kernels="torch")
    assert calls == set()
    error = (change_of_weights(model, samples, **settings) - plain).norm() / plain.norm()
    assert calls == {used}
    assert error < tolerance
    assert error > 1e-3 or "precision" not in settings


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
def test_replayed_graphs_give_each_batch_its_own_features_and_gradients():
    extractor, device = cnn([1, 16, 16], 3).extractor.cuda(), torch.device("cuda")

    def outcomes(forward):
        for batch in batches:
            features = forward(batch)
            gradient = torch.autograd.grad(features.sum(), extractor[0].weight)[0]
            yield features.detach(), gradient.clone()

    batches = torch.randn(5, 10, 1, 16, 16, device=device)
    graphed = training_forward(extractor, TrainSettings(kernels="cuda-graphs"), device)
    torch.testing.assert_close([*outcomes(graphed)], [*outcomes(extractor)], rtol=1e-2, atol=1e-2)


def test_without_numba_pytorch_does_the_same_work(monkeypatch):
    model, samples, weights = cnn([1, 16, 16], 3), images(), {"w": torch.ones(2)}
    plain = change_of_weights(model, samples, kernels="torch", momentum=0, clip=None)
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.setattr(choose, "_has_numba", choose._has_numba.__wrapped__)
    assert torch.equal(change_of_weights(model, samples, momentum=0, clip=None), plain)
    assert scoring_forward(model.extractor, TrainSettings(), CPU) is model.extractor
    assert type(choose.model_sums(weights, weights, 0, 1e-3).change["w"]) is torch.Tensor


@given(st.floats(1e-6, 1), st.integers(-30, 2), st.integers(1, 10_000))
def test_a_change_in_one_pass_has_the_same_words(share, power, among):
    mask, counter = torch.tensor([0, -torch.inf]), torch.tensor(3)
    before = {"w": torch.randn(7, 11).T, "counter": counter, "mask": mask, "b": torch.randn(())}
    after = before | {"w": before["w"] + 10.0**power * torch.randn(11, 7), "counter": counter + 2}
    quick, plain = (
        encode(of(before, after, 0.5, share), ModelSums(before), among)
        for of in (model_sums, ModelSums.of)
    )
    assert torch.equal(quick, plain)


@pytest.mark.parametrize(("value", "cause"), [(torch.nan, "NaN"), (1e5, "too large")])
def test_a_change_in_one_pass_refuses_the_same_values(value, cause):
    before, after = {"w": torch.zeros(2)}, {"w": torch.tensor([1, value])}
    with pytest.raises(RunError, match=cause):
        encode(model_sums(before, after, 0, 1), ModelSums(before), 1000)


def test_resident_data_gives_the_same_batches():
    model, samples = cnn([1, 16, 16], 3), images()
    assert torch.equal(*(change_of_weights(model, s) for s in (samples, resident(samples, CPU))))


class Copies(TorchDispatchMode):
    """Counts the copies to a device that would block."""

    blocking = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._to_copy.default and args[0].is_cpu:
            self.blocking += "device" in kwargs and not kwargs.get("non_blocking")
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("augment", ["none", "crop-flip", "affine"])
def test_no_step_reads_a_value_back_or_waits_for_a_copy(monkeypatch, augment):
    """The meta device stands in for a GPU: it holds no values, and refuses CPU operands."""
    steps, device = [], torch.device("meta")

    def unfused(self, weights, private, lr):
        optimizer = torch.optim.SGD([*weights, *private], lr)
        optimizer.register_step_post_hook(lambda *_: steps.append(1))
        return optimizer

    monkeypatch.setattr(TrainSettings, "build_optimizer", unfused)
    model, dbe = cnn([1, 16, 16], 3).placed(device), Dbe(512, DbeSettings()).to(device)
    dbe.begin(model, {"mean": torch.zeros(512)}, 0)
    phase, samples = Phase("train", model, model.parameters(), [dbe]), resident(images(), device)
    recipe = TrainSettings(batch_size=5, augment=augment, clip=None)
    with Copies() as copies, pytest.raises(RuntimeError, match=r"item\(\)"):
        train_phase(phase, samples, recipe, 0.1, {})
    assert (len(steps), copies.blocking) == (8, 2)  # the order and the labels, once


@given(st.integers(1, 18), st.integers(1, 15), st.integers(1, 21))
def test_the_linear_kernel_equals_pytorchs(batch, vectors, outs):
    layer = nn.Linear(32 * vectors, outs)
    inputs = torch.randn(batch, 32 * vectors, requires_grad=True)
    ours, theirs = linear.rectified_linear(layer, inputs), layer(inputs).relu()
    assert ("Rectified" in type(ours.grad_fn).__name__) == (batch <= linear.LARGEST_BATCH)
    torch.testing.assert_close(ours, theirs)
    operands, upstream = [inputs, *layer.parameters()], torch.randn_like(ours)
    expected = torch.autograd.grad(theirs, operands, upstream)
    for has_graph in (False, True):
        found = torch.autograd.grad(ours, operands, upstream, True, create_graph=has_graph)
        torch.testing.assert_close(found, expected)


@given(st.integers(1, 4), st.sampled_from([32, 64]), st.integers(1, 6), st.integers(1, 7))
def test_the_gradient_on_grey_images_equals_pytorchs(batch, outs, rows, columns):
    layers, inputs = block(1, outs, (rows, columns)), torch.randn(batch, 1, 12, 11)
    ours, theirs = training_forward(layers, TrainSettings(), CPU)(inputs), layers(inputs)
    operands, upstream = list(layers.parameters()), torch.randn_like(ours)
    gradients = (torch.autograd.grad(outputs, operands, upstream) for outputs in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_scoring_through_the_kernels_gives_the_models_features():
    model, samples = cnn([1, 16, 16], 3).placed(CPU), images()
    extract = scoring_forward(model.extractor, TrainSettings(), CPU)
    assert is_sparse(
        scoring_forward(model.extractor[:3], TrainSettings(), CPU)(samples.example(CPU))
    )
    torch.testing.assert_close(model.features(samples, extract), model.features(samples))


PLAIN = {"momentum": 0, "clip": None, "batch_size": 10}


@pytest.mark.parametrize(
    ("shape", "batch_size", "settings", "has_consensus"),
    [
        ([1, 16, 16], 10, None, False),
        ([1, 16, 16], 16, {"momentum": 0.3}, False),
        ([1, 21, 17], 3, {"kappa": 50}, True),
        ([3, 16, 23], 7, {"momentum": 0.3, "distance": "squared-norm", "prbm": False}, True),
        ([3, 16, 16], 11, {"mean_regularization": False}, False),
    ],
)
def test_steps_without_autograd_are_pytorchs(
    shape, batch_size, settings, has_consensus, monkeypatch
):
    model, inputs, ran = cnn(shape, 7), torch.randn(40, *shape), []
    samples = Samples(inputs.__getitem__, torch.arange(40) % 7, torch.empty(40, 0))
    broadcast = {"mean": torch.rand(512)} if has_consensus else {}
    loop = descent.Descent.train
    monkeypatch.setattr(descent.Descent, "train", lambda *a: ran.append(1) or loop(*a))

    def outcome(kernels):
        own = copy.deepcopy(model).placed(CPU)
        plugins = [] if settings is None else [Dbe(512, DbeSettings(**settings))]
        for plugin in plugins:
            plugin.begin(own, broadcast, 0)
        recipe = TrainSettings(
            **PLAIN | {"batch_size": batch_size}, kernels=kernels, private_rate=3
        )
        torch.manual_seed(1)
        loss, _ = train_phase(Phase("", own, own.parameters(), plugins), samples, recipe, 0.01, {})
        pairs = zip(own.parameters(), model.parameters(), strict=True)
        private = [(*plugin.parameters(), plugin.running_mean) for plugin in plugins]
        return torch.tensor(loss), [after - before for after, before in pairs], private

    torch.testing.assert_close(outcome("auto"), outcome("torch"), rtol=1e-3, atol=1e-6)
    assert len(ran) == 1


def test_only_plain_descent_of_the_whole_chain_goes_without_autograd():
    def goes(spoil=lambda model: None, plugins=(), **settings):
        spoil(model := cnn([1, 16, 16], 3).placed(CPU))
        phase = Phase("", model, model.parameters(), list(plugins))
        return plain_descent(phase, TrainSettings(**PLAIN | settings), 0.1) is not None

    assert goes()
    others = {
        "momentum": 0.5,
        "clip": 1,
        "weight_decay": 0.1,
        "optimizer": "adam",
        "batch_size": 17,
    }
    assert not any(goes(**{name: value}) for name, value in others.items())
    assert not goes(plugins=[Plugin()])
    assert not goes(plugins=[Dbe(512, DbeSettings()), Plugin()])
    assert not goes(lambda model: model.head.requires_grad_(False))
    assert not goes(lambda model: model.head.register_forward_hook(print))
    assert not goes(lambda model: model.extractor.insert(6, nn.Dropout()))
    assert not goes(lambda model: model.to(memory_format=torch.contiguous_format))


def test_a_descent_that_diverges_says_so():
    model = cnn([1, 16, 16], 3).placed(CPU)
    with pytest.raises(RunError, match="diverged"):
        train_phase(
            Phase("", model, model.parameters()), images(), TrainSettings(**PLAIN), 1e12, {}
        )
