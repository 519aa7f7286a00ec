"""Central BISE is a federation of one client, which holds the operator's data in this process."""

from dataclasses import replace
from functools import partial

from clients.handlers import answer
from clients.node.client import Client, Run
from fl_debias.data.dataset import Schema
from fl_debias.folders.run import RunFolder
from fl_debias.preflight import operator_shard
from fl_debias.protocol.envelopes import Briefing
from fl_debias.protocol.requests import Sizes
from strategies.federation.federation import Federation
from strategies.federation.transport import InlineTransport


def operator_federation(folder: RunFolder, schema: Schema) -> Federation:
    node = _Operator(folder, schema)
    federation = Federation(InlineTransport(partial(answer, node, debug=True)), folder)
    parts = node.shard.train, node.shard.validation, node.shard.test
    federation.agree(schema, {"operator": Sizes(*map(len, parts))})
    return federation


class _Operator:
    def __init__(self, folder: RunFolder, schema: Schema) -> None:
        self.shard, self._root = operator_shard(folder.config(), schema), folder.checkpoints
        self._client: Client | None = None

    def client(self, briefing: Briefing, name: str, has_begun: bool) -> Client:
        if self._client is None:
            # The data is the server's own, so there is nobody to hide it from.
            briefing = replace(briefing, config=briefing.config | {"privacy": {}})
            self._client = Client(Run(briefing, self._root / name), name, self.shard)
        return self._client
