"""How much a probe can tell of the bias."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def mutual_information(probe_logits: Tensor, bias: Tensor) -> Tensor:
    """Between the true and the probed bias, scaled to [0, 1]; 0 below two samples."""
    samples, values = probe_logits.shape
    if samples < 2:
        return probe_logits.new_zeros(())
    truth = functional.one_hot(bias, values).to(probe_logits.dtype)
    return information_of(truth.T @ probe_logits.softmax(dim=1) / samples)


def information_of(joint: Tensor) -> Tensor:
    """The same, from the shares of the samples by true and by probed value."""
    joint = joint.clamp(min=1e-15)
    # The floor keeps the gradient finite where a value is absent and hardly ever guessed.
    independent = (joint.sum(1, keepdim=True) * joint.sum(0, keepdim=True)).clamp(min=1e-18)
    return torch.sum(joint * torch.log(joint / independent)) / math.log(len(joint))
