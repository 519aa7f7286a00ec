"""Flower's processes for a simulation. They can start before their run is known, and outlast it."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fl_debias.base import storage
from fl_debias.launch.bundle import App
from fl_debias.launch.host import RAY_FILE, RUN_FILE
from fl_debias.launch.processes import ProcessTree, end_of
from fl_debias.launch.superlink import Link

if TYPE_CHECKING:  # Flower is to start before torch is imported
    from fl_debias.launch.resources import Resources


class Runtime:
    def __init__(self, app: App, tree: ProcessTree) -> None:
        """It returns at once, while the processes load."""
        self.app, self.tree, self.link = app, tree, Link.of_simulation(tree)
        self.resources: Resources | None = None  # once it has been given a run
        self._submission: subprocess.Popen[bytes] | None = None
        self._log, self._logged = tree.scratch / "flower.log", 0
        self._next_file = tree.scratch / "next"
        tree.log = self._log
        tree.environment["RAY_preload_python_modules"] = app.worker
        self._superlink, self._host = self.link.spawn(tree), self.link.start_host(tree, app.server)

    def can_run(self, resources: "Resources") -> bool:
        config = resources.federation_config()
        return not self.fault() and (self.resources or resources).federation_config() == config

    def submit(self, run: Path, resources: "Resources") -> None:
        if self.resources:  # the ServerApp has finished a run, and waits for another
            storage.write_bytes(self._next_file, os.fsencode(run), durable=False)
            return
        self.resources = resources
        own = {"num_cpus": resources.workers, "num_gpus": resources.gpus}
        ray = json.dumps({} if resources.cluster_cores else own)
        storage.write_bytes(self.tree.scratch / RAY_FILE, ray.encode(), durable=False)
        command = self.app.run_command(self.tree.scratch, run, resources.workers, self._next_file)
        if self.link.has_started(self._superlink):
            storage.write_bytes(self.tree.scratch / RUN_FILE, b"", durable=False)
            options = "--federation-config", resources.federation_config()
            self._submission = self.tree.start([*command, *options])
        else:
            self._superlink.terminate()
            self._superlink.wait()

    def fault(self) -> str | None:
        if self._submission and self._submission.poll():
            return "Flower did not take the run."
        return end_of(self._superlink, "Flower's SuperLink") or end_of(self._host, "The simulation")

    def copy_log(self, target: Path) -> None:
        """Append what the processes have written since the last call."""
        with self._log.open("rb") as source, target.open("ab") as copy:
            source.seek(self._logged)
            self._logged += copy.write(source.read())


_kept: list[Runtime] | None = None


@contextmanager
def keeping_flower(ahead: App | None = None) -> Iterator[None]:
    """The runs within share Flower's processes. With `ahead`, those start now."""
    global _kept
    if _kept is not None:
        yield
        return
    _kept = [Runtime(ahead, ProcessTree(None))] if ahead else []
    try:
        yield
    finally:
        dismiss()
        _kept = None


def take(app: App, resources: "Resources") -> Runtime:
    if _kept and _kept[0].can_run(resources):
        return _kept.pop()
    dismiss()
    return Runtime(app, ProcessTree(None))


def give_back(runtime: Runtime) -> None:
    if _kept is None or (runtime.resources and runtime.resources.cluster_cores):
        runtime.tree.end()
    else:
        _kept.append(runtime)


def dismiss() -> None:
    while _kept:
        _kept.pop().tree.end()
