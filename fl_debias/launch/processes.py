"""Flower's processes and their scratch folder, which both end with their owner."""

import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from fl_debias.launch.environment import flower_environment


class ProcessTree:
    def __init__(self, log: Path | None) -> None:
        """Without a `log`, the processes write to this one's output."""
        self.log = log
        # Ray puts sockets in the scratch folder, and a socket's path must be short.
        parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 20 else "/tmp"
        self.scratch = Path(tempfile.mkdtemp(prefix="fld", dir=parent))
        self.environment = flower_environment(self.scratch)
        self._children: list[subprocess.Popen[bytes]] = []
        # Each process has a session of its own, so that Ctrl-C reaches only the owner.
        self._reaper = subprocess.Popen(
            [sys.executable, "-m", "fl_debias.launch.reaper", self.scratch],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def start(self, command: Sequence[str]) -> subprocess.Popen[bytes]:
        with self.log.open("ab") if self.log else nullcontext() as log:
            child = subprocess.Popen(
                command,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._children.append(child)
        assert self._reaper.stdin is not None
        self._reaper.stdin.write(f"{child.pid}\n".encode())
        return child

    def output(self, command: Sequence[str], seconds: float = 120) -> str:
        """What a short command prints, or its complaint."""
        try:
            done = subprocess.run(
                command, env=self.environment, capture_output=True, text=True, timeout=seconds
            )
        except subprocess.TimeoutExpired:
            return "It did not answer in time."
        return done.stdout or done.stderr

    def __enter__(self) -> "ProcessTree":
        return self

    def __exit__(self, *exception: object) -> None:
        self.end()

    def end(self) -> None:
        if self._reaper.returncode is None:
            self._reaper.communicate()
        for child in self._children:
            child.kill()
            child.wait()


def end_of(process: subprocess.Popen[bytes], name: str) -> str | None:
    """How it ended, if it has."""
    if (code := process.poll()) == -signal.SIGKILL:
        return f"{name} was killed, as from lack of memory."
    return None if code is None else f"{name} stopped."
