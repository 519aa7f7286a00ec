"""Run a folder's experiment through `flwr run`, on a SuperLink of its own."""

from rich.console import Console

from fl_debias.launch import superlink
from fl_debias.launch.bundle import run_command
from fl_debias.launch.processes import ProcessTree
from fl_debias.launch.resources import Resources
from fl_debias.launch.watch import watching
from fl_debias.rundir import RunFolder


def simulate(folder: RunFolder, console: Console) -> None:
    """Returns when the run is complete; raises its cause if it is not."""
    resources = Resources.plan(folder.config())
    console.print(f"{resources}; writing to {folder.path}")
    with watching(folder, console) as follow, ProcessTree(folder.log_file) as tree:
        start_superlink(tree)
        stream = tree.start(
            [
                *run_command(tree.scratch, folder.path),
                *("--stream", "--federation-config", resources.federation_config()),
            ]
        )
        follow(lambda: stream.poll() is None)


def start_superlink(tree: ProcessTree) -> None:
    superlink.start(tree, superlink.free_port(), ["--insecure", "--simulation"])
