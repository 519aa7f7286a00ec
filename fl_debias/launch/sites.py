"""Run a folder's experiment on real sites, through a coordinator that is already serving."""

import json
import time

from rich.console import Console

from fl_debias.base.errors import RunError, UserError
from fl_debias.config.model import Config
from fl_debias.folders.deployment import CoordinatorFolder
from fl_debias.folders.run import RunFolder
from fl_debias.launch import superlink
from fl_debias.launch.bundle import App
from fl_debias.launch.processes import ProcessTree
from fl_debias.launch.watch import follow, watching

_PATIENCE_SECONDS = 30
_START_UP_SECONDS = 180


def serving_coordinator(config: Config) -> CoordinatorFolder:
    if config.coordinator is None:
        raise UserError("A run on sites needs coordinator=DIR, on the coordinator's machine.")
    coordinator = CoordinatorFolder.open(config.coordinator)
    deadline = time.monotonic() + _PATIENCE_SECONDS  # it may be starting
    while not coordinator.is_serving():
        if time.monotonic() > deadline:
            raise RunError(f"The coordinator is not running: fl-debias serve {coordinator.path}")
        time.sleep(0.2)
    return coordinator


def run_on_sites(app: App, folder: RunFolder, console: Console) -> None:
    """The ServerApp runs under the coordinator, so only Ctrl-C here stops it."""
    config = folder.config()
    coordinator = serving_coordinator(config)
    console.print(f"{len(config.sites)} sites; writing to {folder.path}")
    with watching(folder, console) as refresh, ProcessTree(folder.log_file) as tree:
        superlink.connect(tree, coordinator.port("control_port"), coordinator.authority)
        answer = tree.output([*app.run_command(tree.scratch, folder.path), "--format=json"])
        if '"run-id"' not in answer:
            raise RunError(f"The coordinator did not take the run: {answer}")
        run_id, deadline = str(json.loads(answer)["run-id"]), time.monotonic() + _START_UP_SECONDS
        stream = tree.start(["flwr", "log", run_id, "--stream"])

        def is_alive() -> bool:
            if folder.summary()["status"] == "starting":
                return stream.poll() is None and time.monotonic() < deadline
            return folder.is_locked()

        try:
            follow(folder, refresh, is_alive)
        except BaseException:
            tree.output(["flwr", "stop", run_id])
            raise
