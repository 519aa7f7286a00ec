"""Start a guarded SuperLink on loopback, and reach one as its owner."""

import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import tomli_w

from fl_debias.base import storage
from fl_debias.base.errors import RunError
from fl_debias.folders.deployment import CoordinatorFolder
from fl_debias.launch.internals import is_known
from fl_debias.launch.processes import ProcessTree

_START_UP_SECONDS = 120


@dataclass(frozen=True)
class Link:
    port: int
    secret_file: Path  # whoever can read it may start runs, and take their tasks
    authority: Path | None = None  # a simulation's SuperLink has no TLS

    @classmethod
    def of_simulation(cls, tree: ProcessTree) -> "Link":
        return cls(free_port(), tree.scratch / "secret")

    @classmethod
    def of(cls, coordinator: CoordinatorFolder) -> "Link":
        return cls(coordinator.port("control_port"), coordinator.secret_file, coordinator.authority)

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    @property
    def owners_address(self) -> str:
        """It must stay off command lines, which every user can read."""
        return f"{self.secret_file.read_text()}@{self.address}"

    def spawn(self, tree: ProcessTree, options: Sequence[str] = ()) -> subprocess.Popen[bytes]:
        """Each SuperLink has a new secret, and the tree's `flwr` commands use it."""
        storage.write_bytes(self.secret_file, secrets.token_hex(32).encode(), private=True)
        self.connect(tree)
        return tree.start(
            [
                *(sys.executable, "-P", "-m", "fl_debias.launch.guard"),
                *(options or ("--insecure", "--simulation")),
                *("--host", "127.0.0.1", "--port", str(self.port), "--isolation", "process"),
                *("--superexec-auth-secret-file", str(self.secret_file)),
                "--disable-runtime-dependency-installation",
            ]
        )

    def has_started(self, superlink: subprocess.Popen[bytes]) -> bool:
        """Wait until it listens, or has ended. Another user's process may have taken the port."""
        deadline = time.monotonic() + _START_UP_SECONDS
        with suppress(psutil.Error):
            while superlink.poll() is None and time.monotonic() < deadline:
                sockets = psutil.Process(superlink.pid).net_connections("tcp4")
                if any(own.laddr.port == self.port for own in sockets):
                    return True
                time.sleep(0.1)
        return False

    def start(self, tree: ProcessTree, options: Sequence[str] = ()) -> subprocess.Popen[bytes]:
        if not self.has_started(superlink := self.spawn(tree, options)):
            raise RunError(f"Flower's SuperLink did not start; see {tree.log or 'above'}.")
        return superlink

    def connect(self, tree: ProcessTree) -> None:
        """Make it the default connection in the tree's FLWR_HOME."""
        storage.make_private_folder(home := Path(tree.environment["FLWR_HOME"]))
        tls = {"root-certificates": str(self.authority)} if self.authority else {"insecure": True}
        own = {"address": self.owners_address, **tls}
        write_toml(home / "config.toml", {"superlink": {"default": "own", "own": own}})

    def start_host(self, tree: ProcessTree, server: str) -> subprocess.Popen[bytes]:
        """The process that runs the ServerApp `server`, once it is submitted."""
        if not is_known("flwr"):
            return self.start_superexec(tree)
        # The installed code has its bytecode and its compiled kernels cached, and a bundle has not.
        paths = *map(os.path.abspath, sys.path), tree.environment.get("PYTHONPATH")
        tree.environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        words = server.partition(":")[0], tree.scratch, self.address, self.secret_file
        arguments = map(str, filter(None, (*words, self.authority)))
        return tree.start([sys.executable, "-P", "-m", "fl_debias.launch.host", *arguments])

    def start_superexec(self, tree: ProcessTree) -> subprocess.Popen[bytes]:
        """Flower's own host, for any app."""
        tls = ["--root-certificates", str(self.authority)] if self.authority else ["--insecure"]
        return tree.start(
            [
                *("flower-superexec", *tls, "--runtime-api-address", self.address),
                *("--superexec-auth-secret-file", str(self.secret_file)),
            ]
        )


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        return int(vacant.getsockname()[1])


def write_toml(path: Path, values: Mapping[str, object]) -> Path:
    """Flower gets its configs as files, since its KEY=VALUE parser cannot quote every path."""
    path.write_text(tomli_w.dumps(values), "utf-8")
    return path
