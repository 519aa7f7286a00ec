"""Fitting a client's offset after training, against a search over every shift."""

import numpy as np
import pytest
import torch
from torch import nn

from bise_pruning.samples.indexed import Samples
from fl_debias import personalize
from fl_debias.algorithms.calibration import CalibrationSettings, calibrate
from fl_debias.models.split import SplitModel


def shortcut_model():
    """Its logit difference is its one input, which is -2 or 2 as the bias says."""
    model = SplitModel(nn.Identity(), nn.Linear(1, 2, bias=False))
    model.head.weight.data = torch.tensor([[-0.5], [0.5]])
    return model


def best_shift(inputs, labels, weights):
    shifts = np.linspace(-6, 6, 12001)[:, None]
    losses = np.logaddexp(0, (inputs.numpy().T + shifts) * (1 - 2 * labels.numpy())) @ weights
    return shifts[losses.argmin(), 0]


# Label 1 has 90 rows with the bias and 30 without. Label 0 has 20 and 40.
SIZES = torch.tensor([90, 30, 20, 40])
LABELS, BIASES = (torch.tensor(v).repeat_interleave(SIZES) for v in ([1, 1, 0, 0], [1, 0, 1, 0]))
INPUTS = 4.0 * BIASES[:, None] - 2
# Within a label both bias values weigh alike, and the labels keep their odds.
BALANCED = np.repeat([60 / 90, 60 / 30, 30 / 20, 30 / 40], SIZES)


@pytest.mark.parametrize("samples", [1000, 179])
def test_calibration_balances_the_bias_within_each_label(samples):
    model, data = shortcut_model(), Samples(INPUTS.__getitem__, LABELS, BIASES[:, None])

    def shift(balance):
        fits = (
            calibrate(model, data, torch.zeros(1), CalibrationSettings(samples=samples), balance)
            for _ in range(20)
        )
        return float(np.mean([offset.item() for offset in fits]))

    plain, balanced = (best_shift(INPUTS, LABELS, w) for w in (np.ones(180), BALANCED))
    assert balanced - plain > 0.5
    assert shift(None) == pytest.approx(plain, abs=0.02)
    assert shift(1 / SIZES.repeat_interleave(SIZES)) == pytest.approx(balanced, abs=0.15)


@pytest.mark.parametrize("biases", [BIASES, BIASES[:, None].numpy(), ["FM"[b] for b in BIASES]])
def test_personalize_takes_bias_labels(biases):
    shift = personalize(shortcut_model(), INPUTS, LABELS, biases).head.bias.diff().item()
    assert shift == pytest.approx(best_shift(INPUTS, LABELS, BALANCED), abs=0.01)
