"""Child processes that end with their owner, descendants included."""

import contextlib
import ctypes
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType

import psutil

_PR_SET_PDEATHSIG = 1


class ProcessTree:
    def __init__(self, environment: dict[str, str], log: Path) -> None:
        self.environment, self.log = environment, log
        self._children: list[subprocess.Popen[bytes]] = []
        self._seen: set[psutil.Process] = set()

    def start(self, command: Sequence[str]) -> subprocess.Popen[bytes]:
        with self.log.open("ab") as log:
            child = subprocess.Popen(
                command,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C reaches only us, and we clean up
                preexec_fn=_die_with_parent if sys.platform == "linux" else None,
            )
        self._children.append(child)
        self._seen.add(psutil.Process(child.pid))
        return child

    def take_note(self) -> None:
        """Remember descendants now: once their parent has died, they cannot be traced."""
        for process in self._seen.copy():
            if process.pid in (child.pid for child in self._children):
                with contextlib.suppress(psutil.Error):
                    self._seen.update(process.children(recursive=True))

    def __enter__(self) -> "ProcessTree":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        """Everything that a run stores is written atomically, so nothing needs a gentle stop."""
        previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            stopped: set[psutil.Process] = set()
            # Freeze them first, so that none can start another while we look.
            while fresh := self._seen - stopped:
                for process in fresh:
                    with contextlib.suppress(psutil.Error):
                        process.suspend()
                        self._seen.update(process.children(recursive=True))
                stopped |= fresh
            for process in stopped:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            for child in self._children:
                child.wait()
            _wait_until_gone(stopped)
        finally:
            signal.signal(signal.SIGINT, previous)


def _wait_until_gone(processes: set[psutil.Process]) -> None:
    deadline = time.monotonic() + 10
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


def _die_with_parent() -> None:
    """Even after kill -9. Flower's and Ray's processes in turn watch their own parents."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
