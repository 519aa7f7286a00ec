"""A Ray worker imports this as it starts, and so is ready when its first order comes."""

from fl_debias.launch.tuning import prepare

prepare(
    "flwr.simulation.ray_transport.ray_actor",
    "clients.handlers",
    "clients.node.simulated",
    "fl_debias.protocol.wire",
)
