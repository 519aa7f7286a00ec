"""A real site's SuperNode, which here runs its own tasks in place of Flower's SuperExec.

Flower starts a new interpreter for each message, and sleeps for up to 3 s between messages. Here
one worker process answers all the messages of a run, and so keeps its data in memory.

This script imports nothing of fl-debias: without a policy, the run's bundle answers.
"""

import logging
import multiprocessing
import multiprocessing.forkserver
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from flwr.app import Context, Error, Message
from flwr.cli.install import install_from_fab
from flwr.clientapp.utils import get_load_client_app_fn
from flwr.common.constant import SubStatus
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.fab import Fab
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.inflatable.inflatable_utils import pull_objects
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.retry import make_simple_http_retry_invoker
from flwr.supercore.run import Run, RunNotRunningException
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

PRELOADED = [
    *("torch", "torch._dynamo", "safetensors.torch", "pydantic", "yaml", "PIL.Image"),
    "flwr.supernode.runtime.run_clientapp",
]
POLL_SECONDS = 0.1  # while a run is going
IDLE_SECONDS = 600  # after so long without a message, a site frees its memory and polls slowly
log = logging.getLogger("flwr")
forks = multiprocessing.get_context("forkserver")  # this process has threads, and must not fork


class Worker:
    def __init__(self, run: Run, bundle: Fab) -> None:
        self.run_id = run.run_id
        self.pipe, theirs = forks.Pipe()
        self.process = forks.Process(target=_work, args=(theirs, run, bundle))
        self.process.start()
        theirs.close()

    def answer(self, message: Message, context: Context) -> Message:
        """There is always a reply, since the SuperNode waits for one for ever."""
        try:
            self.pipe.send((TaskIdentity.task_id, message, context))
            return self.pipe.recv()
        except (EOFError, OSError):
            self.end()
            cause = "its worker process was killed, as from lack of memory."
            log.error("A message could not be answered: %s", cause)
            return Message(Error(0, cause), reply_to=message)

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _work(pipe: Connection, run: Run, bundle: Fab) -> None:
    app = None
    while True:
        try:
            TaskIdentity.task_id, message, context = pipe.recv()
        except EOFError:
            return
        TaskIdentity.run_id, TaskIdentity.node_id = run.run_id, context.node_id
        try:
            app = app or _load(run, bundle, "policy" in context.node_config)
            pipe.send(app(message, context))
        except Exception as error:  # its text may quote data
            log.exception("A message could not be answered")
            cause = f"it raised {type(error).__name__}; see its log."
            pipe.send(Message(Error(0, cause), reply_to=message))


def _load(run: Run, bundle: Fab, has_policy: bool) -> Callable[[Message, Context], Message]:
    if has_policy:
        from clients.node.installed import InstalledApp

        return InstalledApp(bundle.content)
    install_from_fab(bundle.content, skip_prompt=True)
    load = get_load_client_app_fn(default_app_ref="", app_path=None, multi_app=True)
    return load(run.fab_id, run.fab_version, bundle.hash_str)


class Executor:
    def __init__(self, address: str) -> None:
        self.address, self.has_task, self.replied = address, threading.Event(), threading.Event()
        self.worker: Worker | None = None

    def sleep(self, seconds: float) -> None:
        """Stands in for the SuperNode's: a long one awaits a message, and a short one our reply."""
        if seconds < 1:
            self.has_task.set()
            self.replied.wait(seconds)
            self.replied.clear()
        else:
            time.sleep(POLL_SECONDS if self.worker else 1)

    def run(self) -> None:
        node, request = (
            self._client(),
            AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP]),
        )
        try:
            while True:
                if self.has_task.wait(IDLE_SECONDS):
                    self.has_task.clear()
                    if token := node.AcquireTask(request).token:
                        self._do(self._client(RuntimeTokenHttpInterceptor(token)))
                elif self.worker:
                    self.worker.end()
                    self.worker = None
        except BaseException:
            log.exception("A task could not be carried out")
            os._exit(1)  # `serve` starts the site again

    def _do(self, client: RuntimeHttpClient) -> None:
        heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(client))
        heartbeat.start()
        message, context, run, bundle = pull_task_input(client)
        if self.worker and (self.worker.run_id != run.run_id or not self.worker.process.is_alive()):
            self.worker.end()
            self.worker = None
        self.worker = self.worker or Worker(run, bundle)
        push_message(client, self.worker.answer(message, context), context)
        heartbeat.stop()
        self.replied.set()
        push_task_output(client, context, SubStatus.COMPLETED, "")
        client.close()

    def _client(self, *interceptors: Any) -> RuntimeHttpClient:
        return RuntimeHttpClient.from_server_address(
            server_address=self.address,
            insecure=True,  # loopback
            root_certificates=None,
            interceptors=list(interceptors),
            retry_invoker=make_simple_http_retry_invoker(),
        )


def leaving_no_half_message(receive: Callable[..., Any]) -> Callable[..., Any]:
    """If a run is stopped while its message arrives, Flower keeps the task without its content.

    That task would come first in the next run, and never end. After other errors Flower drops it.
    """

    def failing(call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except RunNotRunningException:  # it is no Exception
            raise RuntimeError("its run was stopped.") from None

    def receive_whole(**parts: Any) -> Any:
        steps = "pull_object", "confirm_message_received"
        return receive(**parts | {step: partial(failing, parts[step]) for step in steps})

    return receive_whole


def main() -> None:
    """Takes the arguments of `flower-supernode`."""
    from flwr.supernode import start_client_internal
    from flwr.supernode.cli import flower_supernode

    forks.set_forkserver_preload(PRELOADED)
    multiprocessing.forkserver.ensure_running()
    executor = Executor(f"127.0.0.1:{sys.argv[sys.argv.index('--port') + 1]}")
    node = vars(start_client_internal)
    node["time"] = executor  # it has no setting for its pauses
    node["_pull_and_store_message"] = leaving_no_half_message(node["_pull_and_store_message"])
    # A message is announced before its parts are uploaded, and Flower would wait a second for them.
    (pull_objects.__kwdefaults__ or {})["initial_backoff"] = POLL_SECONDS
    threading.Thread(target=executor.run, daemon=True).start()
    try:
        flower_supernode()
    finally:
        for worker in forks.active_children():  # or Python would wait for it
            worker.kill()


if __name__ == "__main__":
    main()
