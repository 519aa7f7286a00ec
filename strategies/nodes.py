"""Wait for the nodes that a run needs."""

import time

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fl_debias.errors import RunError, UserError
from fl_debias.wire import unpack
from strategies.transport import exchange

START_UP_SECONDS = 300


def wait_for_nodes(grid: Grid, wanted: int | None) -> list[int]:
    """Node ids in order of partition id: `wanted` of them, or all that the federation has."""
    deadline = time.monotonic() + START_UP_SECONDS
    partitions: dict[int, int] = {}
    while wanted is None or not partitions.keys() >= set(range(wanted)):
        if time.monotonic() > deadline:
            raise RunError(
                f"Only {len(partitions)} of {wanted or 'the'} clients connected in time."
            )
        strangers = set(grid.get_node_ids()) - set(partitions.values())
        messages = [Message(RecordDict(), node, "query.identify") for node in strangers]
        for message, reply in exchange(grid, messages, 32, START_UP_SECONDS):
            if reply is None or reply.has_error():
                raise RunError(
                    f"A node did not start: {reply.error.reason if reply else 'no reply'}"
                )
            identity = unpack(reply.content).fields
            if None in identity.values():
                raise UserError("Each node's config needs partition-id and num-partitions.")
            wanted = wanted or identity["num-partitions"]
            if wanted > identity["num-partitions"]:
                raise UserError(
                    f"The run needs {wanted} clients, but the federation has "
                    f"{identity['num-partitions']} nodes. Pass --federation-config "
                    f"'num-supernodes={wanted}' to flwr run."
                )
            partitions[identity["partition-id"]] = message.metadata.dst_node_id
        if not strangers:
            time.sleep(0.05)
    return [partitions[partition] for partition in range(wanted)]
