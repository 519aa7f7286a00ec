"""Minimum description length by the online code (Voita and Titov, 2020)."""

import itertools
import math

import torch
from torch import Tensor
from torch.nn import functional

BLOCK_ENDS = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.0625, 0.125, 0.25, 0.5, 1.0)


def description_length(features: Tensor, labels: Tensor, classes: int) -> float:
    """Bits that the labels cost, in the order given, to a receiver who has the features."""
    ends = sorted({max(1, round(share * len(labels))) for share in BLOCK_ENDS})
    # One overall scale, so that the probe's ridge means the same for every model.
    features = features - features.mean(dim=0)
    features = features / features.square().mean().sqrt().clamp(min=1e-12)
    bits = ends[0] * math.log2(classes)
    for start, end in itertools.pairwise(ends):
        weight, bias = _fit_probe(features[:start], labels[:start], classes)
        logits = functional.linear(features[start:end], weight, bias)
        bits += float(
            functional.cross_entropy(logits, labels[start:end], reduction="sum")
        ) / math.log(2)
    return bits


def _fit_probe(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Logistic regression under a Gaussian prior, so that unseen classes keep a finite cost."""
    weight = torch.zeros(classes, features.shape[1], requires_grad=True)
    bias = torch.zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=60, history_size=10, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        fit = functional.cross_entropy(
            functional.linear(features, weight, bias), labels, reduction="sum"
        )
        prior = features.shape[1] / 20 * weight.square().sum() + bias.square().sum() / 2
        loss = (fit + prior) / len(labels)
        loss.backward()
        return loss

    optimizer.step(closure)
    return weight.detach(), bias.detach()
