"""A real site's process: it fetches each message, has a worker answer it, and sends the reply.

One worker answers all the messages of a run, and so keeps its data in memory. The code that comes
with a run is compared with the installed code, and never run.
"""

import logging
import math
import multiprocessing
import multiprocessing.forkserver
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from flwr.app import Context, Error, Message, RecordDict

from fl_debias.base.errors import UserError
from fl_debias.folders.deployment import SiteFolder
from fl_debias.launch.bundle import installed_version
from fl_debias.launch.internals import Fleet, act_as

# Libraries alone: each run imports fl-debias as it is then installed.
PRELOADED = ["torch", "torch._dynamo", "safetensors.torch", "pydantic", "PIL.Image", "flwr.app"]
POLL_SECONDS = 0.1, 1.0  # the pause grows with the wait, since each poll costs the coordinator
CHECK_SECONDS = 5  # between questions whether the run still is
log = logging.getLogger("flwr")
forks = multiprocessing.get_context("forkserver")  # this process has threads, and must not fork


class Worker:
    def __init__(self, node_id: int, run_id: int, values: dict[str, Any], bundle: bytes) -> None:
        self.run_id, context = run_id, Context(run_id, node_id, values, RecordDict(), {})
        self.pipe, theirs = forks.Pipe()
        self.process = forks.Process(target=_work, args=(theirs, context, bundle))
        self.process.start()
        theirs.close()

    def answer(self, message: Message, is_wanted: Callable[[], bool]) -> Message | None:
        """None once its run has ended."""
        try:
            self.pipe.send(message)
            while not self.pipe.poll(CHECK_SECONDS):
                if not is_wanted():
                    self.end()
                    return None
            return self.pipe.recv()
        except (EOFError, OSError):
            self.end()
            return _killed(message)

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _killed(message: Message) -> Message:
    cause = "its worker process was killed, as from lack of memory."
    log.error("A message could not be answered: %s", cause)
    return Message(Error(0, cause), reply_to=message)


def _work(pipe: Connection, context: Context, bundle: bytes) -> None:
    from clients.node.installed import InstalledApp

    act_as(context.node_id, context.run_id)
    app = InstalledApp(bundle)
    with suppress(EOFError):
        while True:
            pipe.send(app(pipe.recv(), context))


class Executor:
    def __init__(self, site: SiteFolder, fleet: Fleet) -> None:
        self.site, self.fleet = site, fleet
        self.worker: Worker | None = None

    def run(self) -> None:
        answered = checked = -math.inf
        while True:
            if message := self.fleet.receive():
                started = time.monotonic()
                if reply := self._answer(message):
                    self.fleet.send(reply, time.monotonic() - started)
                answered = checked = time.monotonic()
            elif self.worker and time.monotonic() - checked > CHECK_SECONDS:
                if not self.fleet.is_running(self.worker.run_id):
                    self._dismiss()
                checked = time.monotonic()
            shortest, longest = POLL_SECONDS
            time.sleep(min(longest, shortest + (time.monotonic() - answered) / 20))

    def _answer(self, message: Message) -> Message | None:
        run_id, fleet = message.metadata.run_id, self.fleet
        if not (self.worker and self.worker.run_id == run_id and self.worker.process.is_alive()):
            self._dismiss()
            if (bundle := fleet.bundle(run_id)) is None:
                return None
            try:
                self.worker = Worker(fleet.node_id, run_id, self.site.values(), bundle)
            except UserError as error:
                log.error("%s", error)
                return Message(Error(0, "its node.toml is wrong; see its log."), reply_to=message)
            except (EOFError, OSError):  # as it started
                return _killed(message)
            log.info("A run has begun.")
        return self.worker.answer(message, lambda: fleet.is_running(run_id))

    def _dismiss(self) -> None:
        if self.worker:
            self.worker.end()
            self.worker = None


def main(site: SiteFolder) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it signs off
    forks.set_forkserver_preload(PRELOADED)
    address = f"{installed_version()}@{site.address()}"  # for the coordinator's `status`
    try:
        with (
            suppress(KeyboardInterrupt),
            Fleet.connected(address, site.authority, site.key) as fleet,
        ):
            log.info("Connected.")
            multiprocessing.forkserver.ensure_running()
            Executor(site, fleet).run()
    finally:
        for worker in forks.active_children():  # or Python would wait for it
            worker.kill()


if __name__ == "__main__":
    main(SiteFolder(Path(sys.argv[1])))
