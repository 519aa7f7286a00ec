import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from bise_pruning import BiseError, FinetuneSettings, extract, load
from bise_pruning.graph.analysis import a_third_off, find_structure
from bise_pruning.graph.calling import steady
from bise_pruning.graph.surgery import remove
from tests.bise_pruning import zoo

X, Y, B = zoo.samples()
DATA = TensorDataset(X, Y, B)
TUNING = FinetuneSettings(steps=2, batch_size=8)


def extracted(model, **options):
    return extract(model, DATA, "fc", steps=6, batch_size=32, probe_epochs=1, **options)


@pytest.mark.parametrize("name", zoo.MODELS)
def test_it_is_pruned_tuned_saved_and_loaded(name):
    result = extracted(getattr(zoo, name)(), finetune=TUNING, holdout=0)
    assert result.sparsity > 0
    assert result.macs[1] < result.macs[0]
    assert result.left_whole.keys() == zoo.MODELS[name].keys()
    for layer, why in zoo.MODELS[name].items():
        assert why in result.left_whole[layer]
    assert not any(module._forward_hooks for module in result.model.modules())

    result.save("model.safetensors")
    loaded, answers = load(getattr(zoo, name)(), "model.safetensors"), []
    for model in (result.model, loaded):
        with steady():
            answers.append(zoo.probabilities(name, model(X.clone())))
    torch.testing.assert_close(*answers)
    assert answers[0].shape == (len(X), 2)
    if name != "always_dropout":
        hits = (answers[0].argmax(1) == Y).double().mean()
        assert result.accuracy[1].overall == pytest.approx(float(hits))
    loaded.train()
    loaded(X[:4].clone())


@pytest.mark.parametrize("name", ["log_softmax", "softmax", "features_first", "compiled"])
def test_an_ending_or_a_wrapper_does_not_change_the_search(name):
    plans = []
    for build in (zoo.plain, getattr(zoo, name)):
        torch.manual_seed(0)
        plans.append(extracted(build()).plan)
    assert plans[0] == plans[1]


@pytest.mark.parametrize("name", ["tied", "tied_memory"])
def test_tied_weights_stay_tied(name):
    result = extracted(getattr(zoo, name)(), finetune=TUNING)
    result.save("model.safetensors")
    for model in (result.model, load(getattr(zoo, name)(), "model.safetensors")):
        assert model.third.weight.data_ptr() == model.second.weight.data_ptr()


def test_frozen_layers_stay_frozen():
    result = extracted(zoo.frozen(), finetune=TUNING)
    assert torch.equal(result.model.first.weight, result.pruned.first.weight)
    assert not result.model.first.weight.requires_grad
    assert not torch.equal(result.model.second.weight, result.pruned.second.weight)
    with pytest.raises(BiseError, match="Every layer is frozen"):
        extracted(zoo.plain().requires_grad_(False), finetune=True)


def test_a_buffer_that_counts_calls_keeps_its_value():
    def counting(self, x):
        self.calls += 1
        return self.fc(x)

    model = zoo.variant(lambda m: m.register_buffer("calls", torch.tensor(7)), end=counting)()
    assert extracted(model).model.calls == model.calls == 7


def test_a_model_saved_in_data_parallel_loads_without():
    result = extracted(zoo.data_parallel())
    result.save("model.safetensors")
    assert torch.equal(load(zoo.plain(), "model.safetensors")(X), result.model(X))


def test_the_default_head_is_not_a_later_side_branch():
    model = zoo.variant(end=lambda self, x: (self.fc(x), self.second(x)))()
    assert find_structure(model, X).head == "fc"


class LikeTimm(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.act1 = nn.Conv2d(3, 12, 3), nn.ReLU()
        self.layer1 = nn.Sequential(nn.Conv2d(12, 12, 3), nn.ReLU(), nn.Conv2d(12, 24, 1))
        self.fc = nn.Linear(24, 2)
        self.num_classes, self.num_features, self.head_hidden_size = 2, 24, 24
        self.feature_info = [{"num_chs": 12, "module": "act1"}, {"num_chs": 24, "module": "layer1"}]

    def forward(self, x):
        return self.fc(self.layer1(self.act1(self.conv1(x))).mean((2, 3)))


def test_what_a_model_says_of_its_widths_stays_true():
    model = LikeTimm()
    structure = find_structure(model, X)
    pruned = remove(model, structure, a_third_off(structure), X)
    assert (pruned.num_features, pruned.head_hidden_size, pruned.num_classes) == (16, 16, 2)
    assert [stage["num_chs"] for stage in pruned.feature_info] == [8, 16]
    assert (model.num_features, model.feature_info[0]["num_chs"]) == (24, 12)


def test_a_count_of_input_columns_is_no_width_to_follow():
    model = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 2))
    model.num_features, example = 6, torch.randn(2, 6)
    structure = find_structure(model, example)
    assert remove(model, structure, a_third_off(structure), example).num_features == 6
