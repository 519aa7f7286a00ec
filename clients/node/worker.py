"""A Ray worker imports this as it starts, and so is ready when its first order comes."""

from fl_debias.launch.preload import preload

preload(
    "flwr.simulation.ray_transport.ray_actor",
    "clients.handlers",
    "clients.node.simulated",
    "fl_debias.protocol.wire",
)
