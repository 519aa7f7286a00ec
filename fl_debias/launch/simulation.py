"""Run a folder's experiment through `flwr run`, on a SuperLink of its own."""

import os
from contextlib import ExitStack

from rich.console import Console

from fl_debias.folders.run import RunFolder
from fl_debias.launch import superlink
from fl_debias.launch.bundle import App
from fl_debias.launch.cluster import joined
from fl_debias.launch.processes import ProcessTree
from fl_debias.launch.resources import Resources
from fl_debias.launch.watch import follow, watching
from fl_debias.preflight import forget_data


def simulate(app: App, folder: RunFolder, console: Console) -> None:
    """Returns when the run is complete; raises its cause if it is not."""
    config = folder.config()
    with ExitStack() as stack:
        cluster = stack.enter_context(ExitStack())  # left after Flower's processes have ended
        tree = stack.enter_context(ProcessTree(folder.log_file))
        if os.environ.get("RAY_ADDRESS"):
            resources = Resources.plan_cluster(config, cluster.enter_context(joined(tree, folder)))
        else:
            resources = Resources.plan(config)
        forget_data()  # Flower's processes read their own
        console.print(f"{resources}; writing to {folder.path}")
        refresh = stack.enter_context(watching(folder, console))
        start_superlink(tree)
        command = app.run_command(tree.scratch, folder.path, resources.workers)
        stream = tree.start(
            [*command, "--stream", "--federation-config", resources.federation_config()]
        )
        try:
            follow(folder, refresh, lambda: stream.poll() is None)
        finally:
            tree.end()  # before the folder is marked, so that no server overwrites the mark


def start_superlink(tree: ProcessTree) -> None:
    superlink.start(tree, superlink.free_port(), ["--insecure", "--simulation"])
