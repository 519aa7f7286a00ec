"""A model's size, arithmetic and latency."""

import statistics
import time

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from bise_pruning.graph.calling import Inputs, device_of, logits_of, map_inputs


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


@torch.no_grad()
def count_macs(model: nn.Module, example: Inputs) -> int:
    """Multiply-accumulates for one input. The model must be in eval mode."""
    pair = map_inputs(example, lambda tensor: tensor[[0, 0]])  # .squeeze() spoils a batch of one
    # The counter does not know the CPU's fused attention kernel.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        logits_of(model, pair)
    return counter.get_total_flops() // 4


@torch.no_grad()
def measure_latency(model: nn.Module, example: Inputs, repeats: int = 20) -> float:
    """Median seconds for the batch `example`. The model must be in eval mode."""
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        logits_of(model, example)
        if device_of(model).type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])
