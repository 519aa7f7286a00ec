import pytest
from torch import nn

from bise_pruning import SearchSettings
from fl_debias.config.resolve import resolve
from fl_debias.data.dataset import Schema
from fl_debias.models.build import build_model


def test_the_papers_preset_starts_and_searches_as_the_authors_do():
    config = resolve("bise-paper-biased-mnist", {})
    schema = Schema(["0", "1"], {}, {"kind": "image", "shape": [3, 28, 28]})
    layers = [m for m in build_model(config.model, schema, 0).modules() if isinstance(m, nn.Conv2d)]
    assert [layer.weight.std().item() for layer in layers] == pytest.approx(
        [(2 / (49 * width)) ** 0.5 for width in (16, 32, 64, 128)], rel=0.05
    )
    paper = SearchSettings.paper(lr=0.01).model_dump()
    assert config.bise.model_dump(include=set(paper)) == paper
