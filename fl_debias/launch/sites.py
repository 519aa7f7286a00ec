"""Run a folder's experiment on real sites, through a coordinator that is already serving."""

import json
import shlex
import subprocess
import time
from contextlib import ExitStack, suppress

from filelock import FileLock
from rich.console import Console

from fl_debias.base import storage
from fl_debias.base.errors import RunError, UserError
from fl_debias.config.model import Config
from fl_debias.folders.deployment import CoordinatorFolder
from fl_debias.folders.run import RunFolder
from fl_debias.launch import superlink
from fl_debias.launch.bundle import App
from fl_debias.launch.host import RUN_FILE
from fl_debias.launch.processes import ProcessTree, end_of
from fl_debias.launch.watch import raise_unless_complete, wait_for_end, watching

_PATIENCE_SECONDS = 30
_START_UP_SECONDS = 180


def serving_coordinator(config: Config) -> CoordinatorFolder:
    if config.coordinator is None:
        raise UserError("A run on sites needs coordinator=DIR, on the coordinator's machine.")
    coordinator = CoordinatorFolder.open(config.coordinator)
    deadline = time.monotonic() + _PATIENCE_SECONDS  # it may be starting
    while not coordinator.is_serving():
        if time.monotonic() > deadline:
            raise RunError(f"The coordinator is not running. {_how_to_start(coordinator)}")
        time.sleep(0.2)
    coordinator.secret()
    return coordinator


def run_on_sites(app: App, folder: RunFolder, console: Console) -> None:
    """The ServerApp runs under this command and not under the coordinator, and so ends with it."""
    config = folder.config()
    coordinator = serving_coordinator(config)
    console.print(f"{len(config.sites)} sites; writing to {folder.path}")
    link, secret = superlink.Link.of(coordinator), coordinator.secret()
    deadline = time.monotonic() + _START_UP_SECONDS

    def loss() -> str | None:
        if not coordinator.is_serving():
            return f"The coordinator stopped. {_how_to_start(coordinator)}"
        return None if coordinator.secret() == secret else "The coordinator restarted."

    def fault() -> str | None:
        if folder.summary()["status"] != "starting":
            turn.close()
        elif time.monotonic() > deadline:
            return "The run's server did not start in time."
        return loss() or end_of(host, "The run's server")

    with watching(folder, console) as refresh:
        with ProcessTree(folder.log_file) as tree, ExitStack() as turn:
            link.connect(tree)
            host = link.start_host(tree, app.server)
            # A host gets whichever run is waiting, so one command at a time has one waiting.
            turn.enter_context(FileLock(coordinator.path / ".submission.lock"))
            answer = tree.output([*app.run_command(tree.scratch, folder.path), "--format=json"])
            if '"run-id"' not in answer:
                raise RunError(loss() or f"The coordinator did not take the run: {answer}")
            run_id = str(json.loads(answer)["run-id"])
            storage.write_bytes(tree.scratch / RUN_FILE, run_id.encode(), durable=False)
            try:
                found = wait_for_end(folder, refresh, fault)
            finally:
                host.terminate()  # it tells the coordinator, and the sites drop their work
                with suppress(subprocess.TimeoutExpired):
                    host.wait(3)
        if folder.summary()["status"] == "failed" and (cause := loss()):
            folder.set_status("failed", cause)  # its server saw only a broken connection
        raise_unless_complete(folder, found)


def _how_to_start(coordinator: CoordinatorFolder) -> str:
    return f"Start it with `fl-debias serve {shlex.quote(str(coordinator.path))}`."
