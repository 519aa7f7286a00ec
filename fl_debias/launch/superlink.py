"""Start a SuperLink on loopback, and point the `flwr` command at one."""

import json
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from fl_debias.deployment.folders import is_listening
from fl_debias.errors import RunError
from fl_debias.launch.processes import ProcessTree

_START_UP_SECONDS = 120


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        return int(vacant.getsockname()[1])


def start(
    tree: ProcessTree, port: int, options: Sequence[str], authority: Path | None = None
) -> subprocess.Popen[bytes]:
    superlink = tree.start(
        [
            *("flower-superlink", *options, "--host", "127.0.0.1", "--port", str(port)),
            "--disable-runtime-dependency-installation",
        ]
    )
    connect(tree, port, authority)
    deadline = time.monotonic() + _START_UP_SECONDS
    while superlink.poll() is None and time.monotonic() < deadline:
        if is_listening(port):
            return superlink
        time.sleep(0.05)
    raise RunError(f"Flower's SuperLink did not start; see {tree.log or 'above'}.")


def connect(tree: ProcessTree, port: int, authority: Path | None) -> None:
    """Make it the default connection in the tree's FLWR_HOME."""
    home = Path(tree.environment["FLWR_HOME"])
    home.mkdir(parents=True, exist_ok=True)
    security = f"root-certificates = {_quoted(authority)}" if authority else "insecure = true"
    lines = "[superlink]", 'default = "own"', "[superlink.own]", f'address = "127.0.0.1:{port}"'
    (home / "config.toml").write_text("\n".join((*lines, security)), "utf-8")


def write_toml(path: Path, texts: Mapping[str, object]) -> Path:
    """A run or node config. Flower's KEY=VALUE parser cannot quote every path."""
    path.write_text("".join(f"{key} = {_quoted(text)}\n" for key, text in texts.items()), "utf-8")
    return path


def _quoted(text: object) -> str:
    return json.dumps(str(text), ensure_ascii=False)
