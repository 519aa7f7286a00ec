"""All that reaches into Flower and Ray beyond their public interfaces.

What only saves time is left out on a version that is not known here, and Flower's own programs do
the work. The guard and the sites' connections have no such stand-in, since Flower's own would run
anybody's code: on another version they work or they fail.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from queue import Queue
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from cryptography.hazmat.primitives.serialization import load_ssh_private_key

if TYPE_CHECKING:  # the launcher imports this module, and has no use for Flower
    from flwr.app import Message

_KNOWN = {"flwr": "1.42.", "ray": "2.55."}
# A message is announced before its parts are uploaded, and Flower would wait a second for them.
_BACKOFF_SECONDS = 0.05


def is_known(package: str) -> bool:
    return version(package).startswith(_KNOWN[package])


def serve_superlink(guard: Callable[[Any, bytes, bool], Any]) -> None:
    """As `flower-superlink` does, but behind `guard(app, secret, has_sites)`."""
    import uvicorn
    from flwr.supercore.http_logging import get_uvicorn_log_config
    from flwr.superlink.cli.flower_superlink import (
        SuperLinkLifespan,
        _parse_superlink_lifespan_config,
    )
    from flwr.superlink.main import create_app

    config = _parse_superlink_lifespan_config()
    assert config.superexec_auth_secret
    logging.getLogger("flwr").info("Starting Flower SuperLink")
    uvicorn.run(
        guard(
            create_app(config, SuperLinkLifespan),
            config.superexec_auth_secret,
            config.enable_supernode_auth,
        ),
        host=config.host,
        port=config.port,
        log_config=get_uvicorn_log_config(logging.INFO),
        access_log=False,
        ssl_keyfile=config.ssl_keyfile,
        ssl_certfile=config.ssl_certfile,
    )


def start_ray(resources: dict[str, Any]) -> None:
    """Without the dashboard's server and the autoscaler, which cost seconds and serve nothing.

    Flower's own call asks for an environment that Ray's first workers lack, so they would idle.
    """
    import ray

    with ExitStack() as starting:
        for unused in ("start_api_server", "start_monitor") if is_known("ray") else ():
            starting.enter_context(patch(f"ray._private.node.Node.{unused}"))
        ray.init(**resources, include_dashboard=False, logging_level=logging.WARNING)


def run_simulation(address: str, secret: bytes) -> None:
    from flwr.simulation.app import run_simulation_process

    token = _acquire(address, secret, None, "SIMULATION")
    with patch("flwr.server.superlink.fleet.vce.vce_api.add_messages_to_queue", _dispatch):
        run_simulation_process(address, Queue(), token, True, None, None, False)


def run_server(address: str, secret: bytes, authority: bytes, run_id: int) -> None:
    from flwr.supercore.inflatable.inflatable_utils import pull_objects
    from flwr.superlink.runtime.run_serverapp import run_serverapp

    token = _acquire(address, secret, authority, "SERVER_APP", run_id)
    sooner = partial(pull_objects, initial_backoff=_BACKOFF_SECONDS)
    with patch("flwr.superlink.grid.http_grid.pull_objects", sooner):
        run_serverapp(address, Queue(), token, False, authority, None, False)


def _acquire(
    address: str, secret: bytes, authority: bytes | None, kind: str, run_id: int | None = None
) -> str:
    """A task's token. Another run's task was left by a killed command, and is let expire."""
    from flwr.proto.runtime_pb2 import AcquireTaskRequest
    from flwr.supercore.constant import TaskType
    from flwr.supercore.interceptors import SuperExecAuthHttpInterceptor
    from flwr.supercore.runtime import RuntimeHttpClient

    signing = SuperExecAuthHttpInterceptor(
        master_secret=secret, protected_methods=["/flwr.proto.Runtime/AcquireTask"]
    )
    request = AcquireTaskRequest(supported_task_types=[TaskType[kind]])
    with RuntimeHttpClient.from_server_address(
        address, not authority, authority, [signing]
    ) as link:
        while True:
            answer = link.AcquireTask(request)
            if answer.token and run_id in (None, answer.task.run_id):
                return str(answer.token)
            time.sleep(0.1)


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


class Registry:
    """A coordinator's list of sites. The `flwr` command would take seconds for each."""

    def __init__(self, address: str, authority: Path) -> None:
        from flwr.supercore.control import ControlHttpClient

        self._link = ControlHttpClient.from_server_address(
            address, False, authority.read_bytes(), []
        )

    def add(self, name: str, public_key: bytes) -> int:
        from flwr.proto.control_pb2 import RegisterNodeRequest

        request = RegisterNodeRequest(public_key=public_key, name=name)
        return int(self._link.RegisterNode(request).node_id)

    def remove(self, node_id: int) -> None:
        from flwr.proto.control_pb2 import UnregisterNodeRequest

        self._link.UnregisterNode(UnregisterNodeRequest(node_id=node_id))


def act_as(node_id: int, run_id: int) -> None:
    """Flower builds no message in a process that is not one of its tasks."""
    from flwr.supercore.task_identity import TaskIdentity

    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, run_id, node_id


class Fleet:
    """A site's connection. Unlike Flower's SuperNode, it opens no port and installs no bundle."""

    def __init__(self, calls: Sequence[Any]) -> None:
        self.node_id, self._receive, self._send, self._get_run, self._get_fab = calls[:5]
        self._pull, self._push, self._confirm = calls[5:]

    @classmethod
    @contextmanager
    def connected(cls, address: str, authority: Path, key_file: Path) -> Iterator["Fleet"]:
        from flwr.supernode.fleet_http_connection import http_request_response

        key: Any = load_ssh_private_key(key_file.read_bytes(), None)
        keys = key, key.public_key()
        with http_request_response(address, False, authority.read_bytes(), keys) as calls:
            yield cls(calls)

    def receive(self) -> "Message | None":
        from flwr.app import Message
        from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree

        if (announced := self._receive()) is None:
            return None
        run_id, tree = announced[0].metadata.run_id, announced[1]
        act_as(self.node_id, run_id)
        with _unless_stopped("received"):
            message = pull_and_inflate_object_from_tree(
                tree,
                partial(self._pull, run_id),
                partial(self._confirm, run_id),
                return_type=Message,
                initial_backoff=_BACKOFF_SECONDS,
            )
            message.metadata.__dict__["_message_id"] = tree.object_id
            return message
        return None

    def send(self, reply: "Message", seconds: float) -> None:
        from flwr.supercore.inflatable.inflatable_object import (
            get_all_nested_objects,
            get_object_tree,
            no_object_id_recompute,
        )
        from flwr.supercore.inflatable.inflatable_utils import push_objects

        reply.metadata.__dict__["_message_id"] = reply.object_id
        with _unless_stopped("sent"), no_object_id_recompute():
            wanted, session = self._send(reply, get_object_tree(reply), seconds)
            push = partial(self._push, reply.metadata.run_id, session)
            push_objects(get_all_nested_objects(reply), push, object_ids_to_push=wanted)

    def bundle(self, run_id: int) -> bytes | None:
        with _unless_stopped("answered"):
            return bytes(self._get_fab(self._get_run(run_id).fab_hash, run_id).content)
        return None

    def is_running(self, run_id: int) -> bool:
        from flwr.supercore.run import RunNotRunningException

        with suppress(RunNotRunningException):
            return self._get_run(run_id) is not None
        return False


@contextmanager
def _unless_stopped(done: str) -> Iterator[None]:
    """One message's failure does not end the connection."""
    from flwr.supercore.run import RunNotRunningException  # it is no Exception

    try:
        yield
    except (RunNotRunningException, Exception) as error:
        cause = str(error) or "its run has ended."
        logging.getLogger("flwr").warning("A message could not be %s: %s", done, cause)
