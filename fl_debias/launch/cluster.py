"""Join the Ray cluster that RAY_ADDRESS names, if all its nodes can take part."""

import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from fl_debias.base.errors import RunError, UserError
from fl_debias.folders.run import RunFolder
from fl_debias.launch.processes import ProcessTree
from fl_debias.launch.resources import Machine

_PROBE_SECONDS = 120


@contextmanager
def joined(tree: ProcessTree, folder: RunFolder) -> Iterator[list[Machine]]:
    """A client moves between nodes, so its state, its data and the app must be on a shared disk."""
    config, shared = folder.config(), folder.path / f".cluster-{uuid.uuid4().hex[:8]}"
    shared.mkdir()
    tree.environment["FLWR_HOME"] = str(shared / "flwr")  # Flower unpacks the app there
    # A user's own modules may be in the working folder.
    modules = tree.environment.get("PYTHONPATH"), os.getcwd()
    tree.environment["PYTHONPATH"] = os.pathsep.join(filter(None, modules))
    inputs = (config.data.path, config.partition.file, config.data.frost)
    if config.data.path is None and config.data.name != "digits":
        inputs = (config.data.cache, *inputs[1:])
    paths = [str(path) for path in inputs if path]
    request = {"shared": str(shared), "inputs": paths, "device": config.device}
    try:
        command = [sys.executable, "-m", "fl_debias.launch.probe", json.dumps(request)]
        answer = tree.output(command, _PROBE_SECONDS).strip().rpartition("\n")[2]
        if not answer.startswith("[{"):
            raise RunError(f"Cannot join the Ray cluster at {os.environ['RAY_ADDRESS']}: {answer}")
        nodes = json.loads(answer)
        for node in nodes:
            name = f"The Ray node {node['address']}"
            if not (node["has_written"] and (shared / node["id"]).exists()):
                raise UserError(
                    f"{name} does not share {folder.path}, where clients keep their state. Put "
                    "--out on a file system that every node mounts at that path, and can write to."
                )
            if node["missing"]:
                raise UserError(f"{name} has no {node['missing'][0]}. Every node needs the data.")
            if node["version"] != version("fl-debias"):
                raise UserError(f"{name} needs fl-debias {version('fl-debias')} installed.")
        if config.device == "cuda" and not any(node["gpu_bytes"] for node in nodes):
            raise UserError("device=cuda, but the Ray cluster has no GPU.")
        yield [Machine(node["cores"], node["gpu_bytes"]) for node in nodes]
    finally:
        shutil.rmtree(shared, ignore_errors=True)
