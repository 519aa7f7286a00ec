"""Asks each node of a Ray cluster what it has and sees, and prints the answers as JSON."""

import contextlib
import json
import logging
import os
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def inspect(node: dict[str, Any], shared: str, inputs: list[str], device: str) -> dict[str, Any]:
    """Runs on the node, which may lack this project."""
    has_written, version, gpu_bytes = False, None, []
    with contextlib.suppress(OSError):
        Path(shared, node["NodeID"]).touch()
        has_written = True
    with contextlib.suppress(metadata.PackageNotFoundError):
        version = metadata.version("fl-debias")
    if version and device != "cpu" and (gpus := int(node["Resources"].get("GPU", 0))):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray hides them from a task that has none
        from fl_debias.base.devices import gpu_memories

        gpu_bytes = [min(gpu_memories(), default=0)] * gpus
    return {
        "id": node["NodeID"],
        "address": node["NodeManagerAddress"],
        "cores": int(node["Resources"]["CPU"]),
        "gpu_bytes": gpu_bytes,
        "has_written": has_written,
        "missing": [path for path in inputs if not os.path.exists(path)],
        "version": version,
    }


def main(request: dict[str, Any]) -> None:
    ray.init(logging_level=logging.ERROR, log_to_driver=False)
    task = ray.remote(num_cpus=0, max_calls=1)(inspect)
    answers = [
        task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote(node, request["shared"], request["inputs"], request["device"])
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU", 0) >= 1
    ]
    print(json.dumps(ray.get(answers)) if answers else "None of its nodes has a CPU to spare.")


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
