"""Share this machine's cores and GPUs out among simulated clients."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from fl_debias.config.model import Config

WORKERS_PER_GPU = 4
_BYTES_PER_WORKER = 1 << 30


@dataclass(frozen=True)
class Resources:
    clients: int
    workers: int
    gpus: int

    @classmethod
    def plan(cls, config: Config, gpus: int | None = None) -> "Resources":
        assert config.clients is not None
        if gpus is None:
            gpus = 0 if config.device == "cpu" else torch.cuda.device_count()
        by_memory = psutil.virtual_memory().available // _BYTES_PER_WORKER
        fitting = WORKERS_PER_GPU * gpus or _cores() // config.threads
        return cls(
            config.clients,
            min(config.workers or max(1, min(fitting, by_memory)), config.clients),
            gpus,
        )

    def federation_config(self) -> str:
        """Ray starts as many workers as its logical CPUs and GPUs have room for."""
        per_gpu = math.ceil(self.workers / self.gpus) if self.gpus else 0
        share = math.floor(1e4 / per_gpu) / 1e4 if per_gpu else 0.0
        return (
            f"num-supernodes={self.clients} init-args-num-cpus={self.workers} "
            f"init-args-num-gpus={self.gpus} client-resources-num-cpus=1 "
            f"client-resources-num-gpus={share}"
        )

    def __str__(self) -> str:
        place = f"{self.gpus} GPU{'s' * (self.gpus > 1)}" if self.gpus else "the CPU"
        return f"{self.clients} clients, {self.workers} at a time on {place}"


def _cores() -> int:
    """Those that this process may use, in a container too."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return cores
    return min(cores, math.ceil(quota / period))
