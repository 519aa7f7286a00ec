"""Runs one simulation for a SuperLink, in place of Flower's SuperExec.

Flower starts its simulation process once a run is submitted, then Ray, and then the workers. Here
all of them load at once. Two functions reach into Flower and Ray, whose versions are pinned.
"""

import json
import logging
import sys
import threading
import time
from pathlib import Path
from queue import Queue
from typing import Any

from fl_debias.launch.tuning import prepare

_POLL_SECONDS = 0.03


def main(address: str, server_module: str, ray_file: str) -> None:
    prepare("ray", "flwr.simulation.app", server_module)
    from flwr.server.superlink.fleet.vce import vce_api
    from flwr.simulation.app import run_simulation_process

    while not Path(ray_file).exists():  # the launcher is still sharing out cores and GPUs
        time.sleep(_POLL_SECONDS)
    if resources := json.loads(Path(ray_file).read_bytes()):
        _start_ray(resources)
    vce_api.add_messages_to_queue = _dispatch
    run_simulation_process(address, Queue(), _await_task(address), True, None, None, False)


def _start_ray(resources: dict[str, Any]) -> None:
    """Without the dashboard's server and the autoscaler, which cost seconds and serve nothing.

    Flower's own call asks for an environment that Ray's first workers lack, so they would idle.
    """
    import ray
    from ray._private.node import Node

    for unused in ("start_api_server", "start_monitor"):
        setattr(Node, unused, lambda *_, **__: None)
    ray.init(**resources, include_dashboard=False, logging_level=logging.WARNING)


def _await_task(address: str) -> str:
    from flwr.proto.runtime_pb2 import AcquireTaskRequest
    from flwr.supercore.constant import TaskType
    from flwr.supercore.retry import make_simple_http_retry_invoker
    from flwr.supercore.runtime import RuntimeHttpClient

    from fl_debias.folders.deployment import is_listening

    while not is_listening(int(address.rpartition(":")[2])):
        time.sleep(_POLL_SECONDS)
    link = RuntimeHttpClient.from_server_address(
        server_address=address,
        insecure=True,  # loopback
        root_certificates=None,
        interceptors=[],
        retry_invoker=make_simple_http_retry_invoker(),
    )
    request = AcquireTaskRequest(supported_task_types=[TaskType.SIMULATION])
    while not (token := link.AcquireTask(request).token):
        time.sleep(3 * _POLL_SECONDS)
    return str(token)


def _dispatch(state: Any, queue: Any, nodes_mapping: Any, f_stop: threading.Event) -> None:
    """Hand each message to the workers as it is stored. Flower looks ten times a second."""
    store, stored = state.store_message_ins, threading.Event()

    def store_and_wake(message: Any) -> Any:
        identifier = store(message)
        stored.set()
        return identifier

    state.store_message_ins = store_and_wake
    while not f_stop.is_set():
        for node in nodes_mapping:
            for message in state.get_message_ins(node_id=node, limit=1):
                queue.put(message)
                stored.set()  # the node may have another
        stored.wait(0.1)
        stored.clear()


if __name__ == "__main__":
    main(*sys.argv[1:])
