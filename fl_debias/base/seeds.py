"""All randomness derives from (seed, client, round, purpose), so no schedule can change it."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(seed: int, *context: str | int) -> int:
    digest = hashlib.sha256(json.dumps([seed, *context]).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def generator(seed: int, *context: str | int) -> np.random.Generator:
    return np.random.default_rng(derive(seed, *context))


@contextmanager
def seeded(seed: int, *context: str | int) -> Iterator[None]:
    """Lend torch's default generator to a block: dropout and layer set-up accept no other."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(derive(seed, *context))
        if devices:
            torch.cuda.manual_seed(derive(seed, *context))
        yield
