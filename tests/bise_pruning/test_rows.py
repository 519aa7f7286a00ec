"""The forms that `extract` reads, and what it reports."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from bise_pruning import BiseError, extract
from bise_pruning.samples.accuracy import Scoring
from bise_pruning.samples.indexed import Samples
from tests.bise_pruning import zoo

X, Y, B = zoo.samples()
PLACES = ["land", "water"]
ROWS = [(x, int(y), PLACES[b]) for x, y, b in zip(X, Y, B, strict=True)]


def extracted(dataset, **options):
    torch.manual_seed(0)
    return extract(zoo.plain(), dataset, steps=6, batch_size=32, probe_epochs=1, **options)


@pytest.mark.parametrize(
    ("dataset", "keys"),
    [
        (ROWS, {}),
        ([(x.numpy(), torch.tensor([float(y)]), b) for x, y, b in ROWS], {}),
        ([{"image": x, "label": y, "bias": b, "path": "a.png"} for x, y, b in ROWS], {}),
        ([{"x": x.tolist(), "y": y, "place": b} for x, y, b in ROWS], {"bias": "place"}),
        (
            [{"scan": x, "x": 0, "sick": bool(y), "place": b} for x, y, b in ROWS],
            {"inputs": "scan", "label": "sick", "bias": ["place"]},
        ),
    ],
)
def test_every_form_of_a_row_gives_the_same_model(dataset, keys):
    assert extracted(dataset, **keys).plan == extracted(TensorDataset(X, Y, B)).plan


def test_a_dicts_keys_go_to_the_arguments_of_their_name():
    model = zoo.variant(forward=lambda self, scale, image: zoo.Net.forward(self, image) * scale)()
    rows = [{"image": x, "scale": torch.ones(1), "labels": y, "bias": b} for x, y, b in ROWS]
    assert extract(model, rows, steps=6).sparsity > 0


@pytest.mark.parametrize(
    ("row", "keys", "cause"),
    [
        ({"x": X[0], "y": 0, "sex": "f"}, {}, "which is the bias"),
        ({"x": X[0], "y": 0, "label": 0}, {}, "which is the label"),
        ({"a": X[0], "b": X[0], "y": 0}, {}, "which the model takes"),
        ({"x": X[0], "y": 0}, {"bias": "sex"}, "Sample 0: it lacks 'sex'"),
        ((X[0], "cat", 0), {}, "whole numbers"),
        ((X[0], 0, None), {}, "not None"),
        ((X[0], 0, float("nan")), {}, "not nan"),
        ((X[0], 0, 0), {"bias": "sex"}, "is no dict"),
        ((object(), 0, 0), {}, "must be tensors"),
        ((X[0, :2], 0, 0), {}, "in the layer 'conv'"),
    ],
)
def test_a_bad_row_names_its_cause(row, keys, cause):
    with pytest.raises(BiseError, match=cause):
        extracted([row], **keys)


def test_a_lack_of_conflicting_samples_is_found_before_the_trace(capsys):
    with pytest.raises(BiseError, match="no conflicting samples"):
        extracted(TensorDataset(X, Y, Y))
    assert "Tracing" not in capsys.readouterr().err


def test_accuracy_by_group():
    model = nn.Linear(1, 1, bias=False).apply(lambda layer: nn.init.ones_(layer.weight))
    x = torch.tensor([-1.0, -1, -1, 1, 1, -1, 1, 1])[:, None]
    labels, biases = torch.tensor([0, 0, 0, 0, 0, 1, 1, 1]), torch.tensor([0, 0, 0, 0, 1, 1, 1, 1])
    samples = Samples(x.__getitem__, labels, biases[:, None])
    scoring = Scoring(samples, samples, [PLACES])
    accuracy = scoring.by_group(scoring.scores(model))
    assert accuracy.groups == {(0, "land"): 3 / 4, (0, "water"): 0, (1, "water"): 2 / 3}
    assert (accuracy.overall, accuracy.balanced, accuracy.worst) == pytest.approx(
        (5 / 8, 17 / 36, 0)
    )


def test_it_shows_progress_and_a_short_account(capsys):
    # Validation lacks "land", and still numbers "water" as training does.
    result = extracted(ROWS, validation=[row for row in ROWS if row[2] == "water"])
    assert "Searching, 0 of 6" in capsys.readouterr().err
    assert result.accuracy[0].sizes == {(0, "water"): 16, (1, "water"): 48}
    assert result.table().splitlines()[1].split()[:3] == ["0,", "water", "16"]
    assert "on validation data" in repr(result)
    assert len(repr(result)) < 220
    extracted(ROWS, progress=False)
    assert capsys.readouterr() == ("", "")
