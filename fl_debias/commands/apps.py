"""The names of the two Flower apps, for the layers below that start them."""

from fl_debias.launch.bundle import PACKAGES, App

APP = App(
    packages=PACKAGES,
    server="strategies.app:app",
    client="clients.app:app",
    worker="clients.node.worker",
)
EXECUTOR = "clients.node.executor"
