"""Start fl-debias as a user does."""

import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil


class Command:
    """fl-debias as a user starts it. Every process under it inherits a mark."""

    def __init__(self, *words, prefix=(), environment=None, entry=("-m", "fl_debias")):
        self.mark, self.home = uuid.uuid4().hex, Path(tempfile.mkdtemp(dir="."))
        own = {"TEST_MARK": self.mark, "HOME": str(self.home.resolve()), "PYTHONUNBUFFERED": "1"}
        self.log = self.home.resolve().with_suffix(".log")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, *entry, *map(str, words)],
                env=os.environ | own | (environment or {}),
                stdout=log,
                stderr=subprocess.STDOUT,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self.descendants = set()

    def output(self):
        return self.log.read_text(errors="replace")

    def wait_for(self, condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert self.process.poll() is None, self.output()
            assert time.monotonic() < deadline, self.output()
            time.sleep(0.05)
        self.descendants = set(psutil.Process(self.process.pid).children(recursive=True))

    def finish(self, status=0):
        try:
            self.process.wait(timeout=800)
        finally:
            self.process.kill()
        output = self.output()
        assert self.process.returncode == status, output
        assert "Traceback" not in output
        return output

    def signal_all(self, number):
        """The command and everything under it, at once."""
        own = psutil.Process(self.process.pid)
        self.descendants = set(own.children(recursive=True))
        for process in (own, *self.descendants):
            with suppress(psutil.Error):
                process.send_signal(number)

    def stop(self):
        self.process.terminate()
        self.process.wait(60)

    def ports(self):
        """Those on which it or a process under it listens, by that process's command line."""
        own = psutil.Process(self.process.pid)
        found = {}
        for process in (own, *own.children(recursive=True)):
            with suppress(psutil.Error):
                for socket in process.net_connections("tcp"):
                    if socket.status == psutil.CONN_LISTEN:
                        found[socket.laddr.port] = " ".join(process.cmdline())
        return found

    def under(self, word):
        """The processes under it with this word in their command line."""
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [child] * (word in " ".join(child.cmdline()))
        return found

    def survivors(self):
        """Ray renames its workers, which hides their environment, so those are known by id."""
        alive = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                ours = (
                    process in self.descendants or process.environ().get("TEST_MARK") == self.mark
                )
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process.cmdline())
        return alive
