"""The names of the two Flower apps, for the layers below that start them."""

from fl_debias.launch.bundle import App, package_folder

APP = App(
    packages=("bise_pruning", "fl_debias", "strategies", "clients"),
    server="strategies.app:app",
    client="clients.app:app",
    worker="clients.node.worker",
)
EXECUTOR = package_folder("clients") / "node" / "executor.py"
