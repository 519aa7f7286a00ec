"""Run a folder's experiment through `flwr run`, on a SuperLink of its own."""

import json
import socket
import subprocess
import time
from pathlib import Path

from rich.console import Console

from fl_debias.errors import RunError, UserError
from fl_debias.launch.bundle import lay_out_app
from fl_debias.launch.processes import ProcessTree
from fl_debias.launch.progress import progress_display
from fl_debias.launch.resources import Resources
from fl_debias.rundir import RunFolder

_START_UP_SECONDS = 120


def simulate(folder: RunFolder, console: Console) -> None:
    """Returns when the run is complete; raises its cause if it is not."""
    resources = Resources.plan(folder.config())
    console.print(f"{resources}; writing to {folder.path}")
    folder.set_status("starting")
    folder.progress_file.unlink(missing_ok=True)
    try:
        with ProcessTree(folder.log_file) as tree, progress_display(folder, console) as refresh:
            stream = _submit(tree, folder, resources)
            # `flwr run --stream` exits 0 whatever happens, so the run folder has the last word.
            while folder.summary()["status"] in ("starting", "running") and stream.poll() is None:
                refresh()
                time.sleep(0.3)
            _raise_unless_complete(folder)
    except KeyboardInterrupt:
        if folder.summary()["status"] != "completed":
            folder.set_status("interrupted")
        raise
    finally:
        folder.progress_file.unlink(missing_ok=True)


def start_superlink(tree: ProcessTree) -> None:
    """On a free loopback port, as the default connection in the tree's FLWR_HOME."""
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = vacant.getsockname()[1]
    superlink = tree.start(
        [
            *("flower-superlink", "--insecure", "--simulation"),
            *("--host", "127.0.0.1", "--port", str(port)),
            "--disable-runtime-dependency-installation",
        ]
    )
    home = Path(tree.environment["FLWR_HOME"])
    home.mkdir(parents=True, exist_ok=True)
    (home / "config.toml").write_text(
        '[superlink]\ndefault = "own"\n'
        f'[superlink.own]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    deadline = time.monotonic() + _START_UP_SECONDS
    while superlink.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.05)
    raise RunError(f"Flower's SuperLink did not start; see {tree.log}.")


def _submit(tree: ProcessTree, folder: RunFolder, resources: Resources) -> subprocess.Popen[bytes]:
    start_superlink(tree)
    # A file, since Flower's KEY=VALUE parser cannot quote every path.
    run_config = tree.scratch / "run.toml"
    run_config.write_text(f"resume = {json.dumps(str(folder.path), ensure_ascii=False)}\n", "utf-8")
    return tree.start(
        [
            *("flwr", "run", str(lay_out_app(tree.scratch / "app")), "--stream"),
            *("--run-config", str(run_config)),
            *("--federation-config", resources.federation_config()),
        ]
    )


def _raise_unless_complete(folder: RunFolder) -> None:
    summary = folder.summary()
    if summary["status"] == "refused":
        raise UserError(summary["error"])
    if summary["status"] != "completed":
        cause = summary.get("error") or f"Flower stopped early: {_last_error(folder.log_file)}"
        folder.set_status("failed", cause)
        raise RunError(f"{cause}\nThe checkpoints so far are kept. The log is {folder.log_file}.")


def _last_error(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()[-200:]
    return next((line.strip() for line in reversed(lines) if "Error" in line), "it gave no cause.")
