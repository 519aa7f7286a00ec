import json
from dataclasses import asdict

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from bise_pruning import BiseError, SearchSettings, extract
from bise_pruning.graph.analysis import a_third_off, find_structure
from bise_pruning.graph.cost import count_macs, count_parameters
from bise_pruning.graph.structure import Structure
from bise_pruning.graph.surgery import remove
from bise_pruning.search.budget import Budget
from bise_pruning.search.masks import Masks
from bise_pruning.search.schedule import search
from tests.bise_pruning import zoo

X, Y, B = zoo.samples()
DATA = TensorDataset(X, Y, B)


def network():
    """The convolutions hold most of the arithmetic, and the linear layers most weights."""
    return nn.Sequential(
        *(nn.Conv2d(3, 24, 3, padding=1), nn.BatchNorm2d(24), nn.ReLU()),
        *(nn.Conv2d(24, 24, 3, padding=1, groups=24), nn.Conv2d(24, 30, 1), nn.PReLU(30)),
        *(nn.MaxPool2d(4), nn.Flatten(), nn.Linear(120, 64), nn.ReLU(), nn.Linear(64, 2)),
    ).eval()


def test_a_structure_knows_the_size_of_any_cut_also_after_the_wire():
    model = network()
    structure = Structure.from_dict(json.loads(json.dumps(asdict(find_structure(model, X)))))
    pruned = remove(model, structure, mask := a_third_off(structure), X)
    assert structure.shares(mask).tolist() == pytest.approx(
        [
            count_parameters(pruned) / count_parameters(model),
            count_macs(pruned, X) / count_macs(model, X),
        ]
    )


@pytest.mark.parametrize("share", [0.1, 0.9])
@pytest.mark.parametrize(
    "options",
    [
        {"steps": 12},
        {"steps": 12, "validation": DATA},
        {"settings": SearchSettings.paper(epochs=4, probe_epochs=1)},
    ],
    ids=["sampled", "best", "paper"],
)
def test_a_sparsity_is_met(share, options):
    result = extract(network(), DATA, sparsity=share, batch_size=32, **options)
    assert share <= result.sparsity < share + 0.03


class Server:
    """No model and no data. Every unit is as useful as any other."""

    def __init__(self, structure, **settings):
        self.structure = structure
        self.masks = Masks(structure.units, 1, [], SearchSettings(steps=20, gamma=0, **settings))

    def gradient(self, round_):
        self.masks.logits.grad = torch.randn(self.structure.units) - 0.3
        return 0.0

    def result(self):
        for _ in search(self):
            pass
        return self.structure.mask(self.masks.chosen)


def test_each_target_takes_the_units_that_cost_most_of_it():
    structure = find_structure(network(), X)
    small, fast = (Server(structure, **{key: 0.5}).result() for key in ("sparsity", "mac_sparsity"))
    assert 0.47 < structure.shares(small)[0] <= 0.5 < structure.shares(fast)[0]
    assert 0.47 < structure.shares(fast)[1] <= 0.5
    assert structure.kept(fast)["0"] < structure.kept(small)["0"]
    assert structure.kept(fast)["8"] > structure.kept(small)["8"]


def test_widths_are_rounded_within_both_targets():
    structure = find_structure(network(), X)
    mask = Server(structure, sparsity=0.6, mac_sparsity=0.4, multiple=8).result()
    assert all(kept % 8 == 0 or kept == size for kept, size in structure.kept(mask).values())
    assert (structure.shares(mask) <= torch.tensor([0.4, 0.6])).all()


def test_rounding_flips_the_units_nearest_to_zero():
    structure = find_structure(network(), X)
    logits = torch.cat([torch.arange(24.0) - 5, torch.arange(30.0) - 2, -torch.arange(1.0, 65)])
    mask = structure.mask(Budget(structure, SearchSettings(multiple=8)).settled(logits))
    expected = [torch.arange(24) >= 8, torch.ones(30, dtype=torch.bool), torch.arange(64) < 8]
    assert torch.equal(mask, torch.cat(expected))


def test_a_target_out_of_reach_is_refused_before_the_search(capsys):
    with pytest.raises(BiseError, match=r"mac_sparsity=0.9 is out of reach: at most \d+%"):
        extract(zoo.quickstart(), DATA, mac_sparsity=0.9)
    assert "Searching" not in capsys.readouterr().err


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_a_cut_keeps_the_layout(layout):
    model = network().to(memory_format=layout)
    structure = find_structure(model, X)
    pruned = remove(model, structure, a_third_off(structure), X)
    for weight in (weight for weight in pruned.parameters() if weight.dim() == 4):
        assert weight.stride() == torch.empty(weight.shape, memory_format=layout).stride()
