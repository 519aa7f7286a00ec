"""Start a SuperLink on loopback, and point the `flwr` command at one."""

import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import tomli_w

from fl_debias.base.errors import RunError
from fl_debias.folders.deployment import is_listening
from fl_debias.launch.processes import ProcessTree

_START_UP_SECONDS = 120


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        return int(vacant.getsockname()[1])


def start(
    tree: ProcessTree, port: int, options: Sequence[str], authority: Path | None = None
) -> subprocess.Popen[bytes]:
    superlink = spawn(tree, port, options, authority)
    if not has_started(superlink, port):
        raise RunError(f"Flower's SuperLink did not start; see {tree.log or 'above'}.")
    return superlink


def spawn(
    tree: ProcessTree, port: int, options: Sequence[str], authority: Path | None = None
) -> subprocess.Popen[bytes]:
    connect(tree, port, authority)
    return tree.start(
        [
            *("flower-superlink", *options, "--host", "127.0.0.1", "--port", str(port)),
            "--disable-runtime-dependency-installation",
        ]
    )


def has_started(superlink: subprocess.Popen[bytes], port: int) -> bool:
    """Wait until it listens, or has ended."""
    deadline = time.monotonic() + _START_UP_SECONDS
    while superlink.poll() is None and time.monotonic() < deadline:
        if is_listening(port):
            return True
        time.sleep(0.05)
    return False


def connect(tree: ProcessTree, port: int, authority: Path | None) -> None:
    """Make it the default connection in the tree's FLWR_HOME."""
    home = Path(tree.environment["FLWR_HOME"])
    home.mkdir(parents=True, exist_ok=True)
    security = {"root-certificates": str(authority)} if authority else {"insecure": True}
    own = {"address": f"127.0.0.1:{port}", **security}
    write_toml(home / "config.toml", {"superlink": {"default": "own", "own": own}})


def write_toml(path: Path, values: Mapping[str, object]) -> Path:
    """Flower gets its configs as files, since its KEY=VALUE parser cannot quote every path."""
    path.write_text(tomli_w.dumps(values), "utf-8")
    return path
