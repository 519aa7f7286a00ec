"""Share cores and GPUs out among simulated clients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import joblib
import numpy as np
import psutil

from fl_debias.base.devices import gpu_memories
from fl_debias.config.model import Config
from fl_debias.launch.memory import client_bytes
from fl_debias.preflight import survey

MOST_WORKERS_PER_GPU = 8  # more would only wait for each other's kernels
_BYTES_PER_WORKER = 1 << 30


@dataclass(frozen=True)
class Machine:
    cores: int
    gpu_bytes: Sequence[int]  # each GPU's memory

    @classmethod
    def local(cls) -> "Machine":
        return cls(joblib.cpu_count(), gpu_memories())


@dataclass(frozen=True)
class Resources:
    clients: int
    workers: int
    gpus: int
    has_node_for_each: bool  # so that a time-out concerns one client
    cluster_cores: int | None = None  # of each worker, on a cluster that is already running

    @classmethod
    def plan(cls, config: Config, machine: Machine | None = None) -> "Resources":
        assert config.clients is not None
        if machine is None:  # a GPU that is not wanted is not touched
            machine = Machine(joblib.cpu_count(), []) if config.device == "cpu" else Machine.local()
        gpus = 0 if config.device == "cpu" else len(machine.gpu_bytes)
        fitting = machine.cores // config.threads
        if gpus:
            fitting = gpus * _workers_per_gpu(config, min(machine.gpu_bytes), fitting // gpus)
        by_memory = psutil.virtual_memory().available // _BYTES_PER_WORKER
        workers = config.workers or max(1, min(fitting, by_memory))
        return cls(config.clients, min(workers, config.clients), gpus, bool(config.timeout))

    @classmethod
    def plan_cluster(cls, config: Config, machines: Sequence[Machine]) -> "Resources":
        """Flower fills a cluster with workers, so their number is set through their size."""
        assert config.clients is not None
        memories = [] if config.device == "cpu" else [b for m in machines for b in m.gpu_bytes]
        machines = [machine for machine in machines if machine.gpu_bytes or not memories]
        total = sum(machine.cores for machine in machines)
        wanted = total // config.threads
        if memories:
            per_gpu = _workers_per_gpu(config, min(memories), wanted // len(memories))
            wanted = len(memories) * per_gpu
        wanted = max(1, min(config.workers or wanted, config.clients))
        cores = min(max(config.threads, total // wanted), max(m.cores for m in machines))
        workers = sum(machine.cores // cores for machine in machines)
        return cls(
            config.clients,
            min(workers, wanted) if memories else workers,
            len(memories),
            bool(config.timeout),
            cores,
        )

    @property
    def nodes(self) -> int:
        """One for each worker, which answers for its share of the clients in one message."""
        return self.clients if self.has_node_for_each else min(self.workers, self.clients)

    def federation_config(self) -> str:
        """Ray starts as many workers as its logical CPUs and GPUs have room for."""
        share = _gpu_share(math.ceil(self.workers / self.gpus)) if self.gpus else 0.0
        own_ray = f"init-args-num-cpus={self.workers} init-args-num-gpus={self.gpus} "
        return (
            f"num-supernodes={self.nodes} {'' if self.cluster_cores else own_ray}"
            f"client-resources-num-cpus={self.cluster_cores or 1} client-resources-num-gpus={share}"
        )

    def __str__(self) -> str:
        place = f"{self.gpus} GPU{'s' * (self.gpus > 1)}" if self.gpus else "the CPU"
        cluster = " of the Ray cluster" if self.cluster_cores else ""
        return f"{self.clients} clients, {self.workers} at a time on {place}{cluster}"


def _gpu_share(workers: int) -> float:
    """Ray counts in ten-thousandths. Flower carries a float32, in which 0.2 is over a fifth."""
    parts = 10_000 // workers
    return (parts - (float(np.float32(parts / 10_000)) * workers > 1)) / 10_000


def _workers_per_gpu(config: Config, gpu_bytes: int, cores: int) -> int:
    """Each worker keeps a core busy launching kernels."""
    if config.gpu_share:
        return math.floor(1 / config.gpu_share + 1e-3)
    by_memory = int(0.9 * gpu_bytes // client_bytes(survey(config)))
    return max(1, min(by_memory, cores, MOST_WORKERS_PER_GPU))
