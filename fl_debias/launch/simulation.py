"""Run a folder's experiment through `flwr run`, on a SuperLink of its own."""

import os
from contextlib import ExitStack

from rich.console import Console

from fl_debias.folders.run import RunFolder
from fl_debias.launch.bundle import App
from fl_debias.launch.cluster import joined
from fl_debias.launch.processes import ProcessTree
from fl_debias.launch.resources import Resources
from fl_debias.launch.runtime import Runtime, give_back, take
from fl_debias.launch.superlink import Link
from fl_debias.launch.watch import raise_unless_complete, wait_for_end, watching
from fl_debias.preflight import forget_data


def simulate(app: App, folder: RunFolder, console: Console) -> None:
    """Returns when the run is complete; raises its cause if it is not."""
    config = folder.config()
    with ExitStack() as cluster:  # left after Flower's processes have ended
        if os.environ.get("RAY_ADDRESS"):
            tree = cluster.enter_context(ProcessTree(folder.log_file))
            resources = Resources.plan_cluster(config, cluster.enter_context(joined(tree, folder)))
            runtime = Runtime(app, tree)
        else:
            resources = Resources.plan(config)
            runtime = take(app, resources)
        forget_data()  # Flower's processes read their own
        console.print(f"{resources}; writing to {folder.path}")
        with watching(folder, console) as refresh:

            def show() -> None:
                runtime.copy_log(folder.log_file)
                refresh()

            try:
                runtime.submit(folder.path, resources)
                fault = wait_for_end(folder, show, runtime.fault)
                runtime.copy_log(folder.log_file)
            finally:
                if folder.summary()["status"] == "completed":
                    give_back(runtime)
                else:  # before the folder is marked, so that no server overwrites the mark
                    runtime.tree.end()
            raise_unless_complete(folder, fault)


def start_superlink(tree: ProcessTree) -> None:
    """For any app, which the tree's `flwr run` then submits."""
    link = Link.of_simulation(tree)
    link.start(tree)
    link.start_superexec(tree)
