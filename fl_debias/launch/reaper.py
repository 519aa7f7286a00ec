"""Ends a launcher's processes and removes its scratch folder once the launcher is gone.

It reads process ids from standard input, and acts when that closes: the one sign of the
launcher's end that also comes after kill -9. A run stores everything atomically, so nothing
needs a gentle stop.
"""

import contextlib
import os
import select
import shutil
import sys
import time

import psutil


def watch() -> set[psutil.Process]:
    """Descendants are noted as they appear: once their parent has died, they cannot be traced."""
    roots: set[psutil.Process] = set()
    seen: set[psutil.Process] = set()
    while True:
        if select.select([sys.stdin], [], [], 1)[0]:
            if not (received := os.read(sys.stdin.fileno(), 4096)):
                return seen
            for pid in received.split():
                with contextlib.suppress(psutil.Error):
                    roots.add(psutil.Process(int(pid)))
        for root in roots:
            with contextlib.suppress(psutil.Error):
                seen |= {root, *root.children(recursive=True)}


def end(processes: set[psutil.Process]) -> None:
    frozen: set[psutil.Process] = set()
    # Freeze them first, so that none can start another while we look.
    while fresh := processes - frozen:
        for process in fresh:
            with contextlib.suppress(psutil.Error):
                process.suspend()
                processes.update(process.children(recursive=True))
        frozen |= fresh
    for process in frozen:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 10
    for process in frozen:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


if __name__ == "__main__":
    end(watch())
    shutil.rmtree(sys.argv[1], ignore_errors=True)
