"""`engine=inline`: the server and all the clients in this process, without Flower or Ray."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from rich.console import Console

from clients import handlers
from clients.node.simulated import SimulatedNode
from fl_debias.folders.run import RunFolder
from fl_debias.launch.watch import raise_unless_complete, watching
from strategies.federation.transport import InlineTransport
from strategies.pipeline import recording_failure, run_experiment


def run_inline(folder: RunFolder, console: Console) -> None:
    console.print(f"{folder.config().clients} clients, in this process; writing to {folder.path}")
    transport = InlineTransport(partial(handlers.answer, SimulatedNode(folder.lent), debug=True))
    with watching(folder, console, "starting") as refresh, _as_a_guest(folder):
        try:
            with recording_failure(folder):
                run_experiment(transport, folder, refresh)
        except Exception:
            raise_unless_complete(folder)  # with the exception as its context, for a debugger
            raise


@contextmanager
def _as_a_guest(folder: RunFolder) -> Iterator[None]:
    """Leave the caller's threads, random state and terminal as they were."""
    log, file = (
        logging.getLogger("flwr.fl_debias"),
        logging.FileHandler(folder.log_file, "a", "utf-8"),
    )
    threads, level = torch.get_num_threads(), log.level
    log.addHandler(file)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with torch.random.fork_rng([]), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(threads)
        log.removeHandler(file)
        log.setLevel(level)
        log.propagate = True
        file.close()
