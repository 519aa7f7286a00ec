import pytest
import torch
from torch import nn

from bise_pruning import SearchSettings
from bise_pruning.graph.cost import count_macs
from fl_debias import load_model
from fl_debias.config.resolve import resolve
from fl_debias.data.dataset import Schema
from fl_debias.models.build import build_model
from tests.support.runs import QUICK, run


def test_the_papers_preset_starts_and_searches_as_the_authors_do():
    config = resolve("bise-paper-biased-mnist", {})
    schema = Schema(["0", "1"], {}, {"kind": "image", "shape": [3, 28, 28]})
    layers = [m for m in build_model(config.model, schema, 0).modules() if isinstance(m, nn.Conv2d)]
    assert [layer.weight.std().item() for layer in layers] == pytest.approx(
        [(2 / (49 * width)) ** 0.5 for width in (16, 32, 64, 128)], rel=0.05
    )
    paper = SearchSettings.paper(lr=0.01).model_dump()
    assert config.bise.model_dump(include=set(paper)) == paper


@pytest.mark.parametrize(
    "search", [[], ["bise.schedule=epochs", "bise.epochs=2", "bise.probe_momentum=0.9"]]
)
def test_a_federation_prunes_to_a_budget(search, tmp_path):
    words = [word for word in QUICK if not (search and word.startswith("bise.steps"))]
    words += [*search, "rounds=1", "bise.mac_sparsity=0.5", "bise.multiple=4"]
    folder, image = run(tmp_path / "run", *words), torch.zeros(1, 3, 8, 8)
    whole, pruned = (load_model(folder.path, stage) for stage in ("global", "pruned"))
    assert 0.3 < count_macs(pruned, image) / count_macs(whole, image) <= 0.5
    assert all(kept % 4 == 0 for kept, _ in folder.result("pruning")["kept"].values())
