"""Keep a client's encoded samples on its GPU, so that a step copies nothing."""

import math

import torch

from bise_pruning.samples.indexed import Samples
from fl_debias.data.dataset import Schema
from fl_debias.data.inputs.joined import main_encoding

MAX_BYTES = 1 << 30  # for a whole data set, since a worker comes to serve every client


def resident_bytes(rows: int, schema: Schema) -> int:
    """Zero for data that stays on the CPU: too large, or made anew for each batch."""
    needed = 4 * rows * math.prod(schema.encoding["shape"])
    is_made_anew = {"tokenizer", "given", "backbone"} & main_encoding(schema.encoding).keys()
    return 0 if needed > MAX_BYTES or is_made_anew else needed


def resident(samples: Samples, device: torch.device) -> Samples:
    if len(samples) == 0:
        return samples
    inputs = samples.fetch(torch.arange(len(samples))).to(device)
    return Samples(inputs.__getitem__, samples.labels, samples.biases, device, samples.target)
