"""A node that answers for any simulated client. It caches their data, and never their state."""

from pathlib import Path

from clients.node.client import Client, Run
from fl_debias.base.errors import UserError
from fl_debias.folders.run import OWN, Lent
from fl_debias.preflight import shards_of
from fl_debias.protocol.envelopes import Briefing


class SimulatedNode:
    def __init__(self, lent: Lent = OWN) -> None:
        self._lent = lent
        self._briefing: Briefing | None = None
        self._clients: dict[str, Client] = {}

    def client(self, briefing: Briefing, name: str, has_begun: bool) -> Client:
        if briefing is not self._briefing and briefing != self._briefing:
            self._clients = _clients(briefing, self._lent)
        self._briefing = briefing
        return self._clients[name]


def _clients(briefing: Briefing, lent: Lent) -> dict[str, Client]:
    if briefing.state_root is None:
        raise UserError("its node config needs name, data-path and state-dir.")
    run = Run(briefing, Path(briefing.state_root))
    run.config = lent.attached(run.config)
    if not run.state_root.parent.is_dir():
        raise UserError(f"its Ray node does not share {run.state_root.parent}, as every node must.")
    clients = [Client(run, name, shard) for name, shard in shards_of(run.config).items()]
    # Until there is a schema, the server knows no names.
    return {c.name if briefing.agreed else f"#{at}": c for at, c in enumerate(clients)}


WORKER = SimulatedNode()  # modules stay loaded in a Ray actor, and so does this
