"""`serve`: keep a coordinator's or a site's processes running."""

import contextlib
import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rich.console import Console

from fl_debias.base import storage
from fl_debias.base.errors import RunError, UserError
from fl_debias.deployment.keys import public_half, require_private
from fl_debias.folders.deployment import CoordinatorFolder, SiteFolder
from fl_debias.launch import superlink
from fl_debias.launch.processes import ProcessTree
from fl_debias.protocol.private.account import cost_of_all

RETRY_SECONDS = 5


def serve(path: Path, executor: Path, console: Console) -> None:
    """Until interrupted. When one of its processes ends, all are started again."""
    attempt: Callable[[ProcessTree], None]
    if (site := SiteFolder(path)).settings_file.is_file():
        _check_site(site)
        console.print(trust(site))
        attempt = partial(_run_site, site, executor, console)
    elif (coordinator := CoordinatorFolder(path)).settings_file.is_file():
        _check_coordinator(coordinator)
        attempt = partial(_run_coordinator, coordinator, console)
    else:
        raise UserError(
            f"{path} is not a coordinator's or a site's folder from `fl-debias deploy`."
        )
    os.chdir(site.path)
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            try:
                with ProcessTree(None) as tree:
                    attempt(tree)
            except RunError as error:
                console.print(f"{error} Trying again in {RETRY_SECONDS} s.")
            time.sleep(RETRY_SECONDS)


def _check_site(site: SiteFolder) -> None:
    require_private(site.key)
    node = site.node()
    if not node.data_path.exists():
        raise UserError(f"There is no {node.data_path}. Set data-path in {site.node_config}.")
    if node.policy and node.policy.secure:
        if not site.peers_file.is_file():
            raise UserError(f"Secure sums need {site.peers_file}, which `fl-debias deploy` writes.")
        if site.peers().get(node.name) != public_half(site.key):
            raise UserError(
                f"{site.peers_file} does not list this site's own key as '{node.name}'."
            )
    try:
        node.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the state folder {node.state_dir}: {error}") from error


def trust(site: SiteFolder) -> str:
    node = site.node()
    if node.policy is None:
        said = (
            f"This site has no [policy], so it trusts whoever can start a run at {site.address()}: "
            "it executes their code, with this account's rights. docs/deployment.md says how to "
            "make it private."
        )
    else:
        sums = f"only secure sums over {node.policy.min_sites} or more sites"
        sends = sums if node.policy.secure else "plain replies too"
        said = f"This site runs only its installed code, and sends {sends}."
        if total := node.policy.total:
            cost = cost_of_all(node.ledger, total)
            spent = f"{total.epsilon_of(cost):.3g}" if cost else "none"
            said += (
                f" It adds noise, and has spent {spent} of its total epsilon of {total.epsilon:g}."
            )
    if site.peers_file.is_file():
        peers = sorted(site.peers().items())
        fingerprint = hashlib.sha256(json.dumps(peers).encode()).hexdigest()[:32]
        names = ", ".join(name for name, _ in peers)
        said += f"\nIts peers are {names}. Each should see this fingerprint: {fingerprint}"
    return f"{said}\nIt logs what it sends in {node.log_file}"


def node_values(site: SiteFolder) -> dict[str, str]:
    """The SuperNode's node config. Paths are absolute, since it has a HOME of its own."""
    node = site.node()
    paths = {"data-path": node.data_path, "state-dir": node.state_dir, "folder": site.path}
    policy = {"policy": node.policy.model_dump_json(by_alias=True)} if node.policy else {}
    return {"name": node.name} | {key: str(path) for key, path in paths.items()} | policy


def _run_site(site: SiteFolder, script: Path, console: Console, tree: ProcessTree) -> None:
    node, port = site.node(), superlink.free_port()
    console.print(f"Site '{node.name}' connects to {site.address()}, with {node.data_path}")
    values = node_values(site)
    supernode = tree.start(
        [
            *(sys.executable, "-P", str(script), "--superlink", site.address()),
            *("--root-certificates", str(site.authority)),
            *("--auth-supernode-private-key", str(site.key)),
            *("--node-config", str(superlink.write_toml(tree.scratch / "node.toml", values))),
            *("--isolation", "process", "--host", "127.0.0.1", "--port", str(port)),
        ]
    )
    try:
        while supernode.poll() is None:
            time.sleep(0.5)
    finally:
        # A node that signs off may return at once. Otherwise it is refused for up to a minute.
        supernode.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            supernode.wait(5)
    raise RunError("The SuperNode stopped.")


def _check_coordinator(coordinator: CoordinatorFolder) -> None:
    require_private(coordinator.key)
    coordinator.sites()
    _nginx()
    for name in ("port", "control_port"):
        try:
            socket.create_server(("127.0.0.1", coordinator.port(name))).close()
        except OSError as error:
            raise RunError(f"Cannot use port {coordinator.port(name)}: {error}") from error


def _run_coordinator(coordinator: CoordinatorFolder, console: Console, tree: ProcessTree) -> None:
    """The SuperLink keeps no database: the registry is the one record of who may connect."""
    link = superlink.start(
        tree,
        coordinator.port("control_port"),
        [
            *("--enable-supernode-auth", "--ssl-ca-certfile", str(coordinator.authority)),
            *(
                "--ssl-certfile",
                str(coordinator.certificate),
                "--ssl-keyfile",
                str(coordinator.key),
            ),
        ],
        coordinator.authority,
    )
    registrar = _Registrar(coordinator, tree, console)
    registrar.follow_registry()
    proxy = tree.start([_nginx(), "-p", str(tree.scratch), "-c", str(coordinator.proxy_config)])
    console.print(f"The coordinator serves sites on port {coordinator.port('port')}.")
    while link.poll() is None and proxy.poll() is None:
        registrar.follow_registry()
        time.sleep(1)
    raise RunError(f"{'nginx' if link.poll() is None else 'The SuperLink'} stopped.")


class _Registrar:
    def __init__(self, coordinator: CoordinatorFolder, tree: ProcessTree, console: Console) -> None:
        self.coordinator, self.tree, self.console = coordinator, tree, console
        self.nodes: dict[tuple[str, str], str] = {}  # (site, public key) -> node id
        self.complaint = ""

    def follow_registry(self) -> None:
        try:
            wanted = self.coordinator.sites().items()
        except UserError as error:  # a stray file must not end a run
            if str(error) != self.complaint:
                self.console.print(str(error))
            self.complaint = str(error)
            return
        for site, key in self.nodes.keys() - wanted:
            self.tree.output(["flwr", "supernode", "unregister", self.nodes.pop((site, key))])
            self.console.print(f"Site '{site}' is no longer registered.")
        for site, key in sorted(wanted - self.nodes.keys()):
            command = ["flwr", "supernode", "register", str(self.coordinator.public_key_file(site))]
            answer = self.tree.output(
                [*command, "--name", storage.file_name(site), "--format=json"]
            )
            if '"node-id"' not in answer:
                raise RunError(f"Cannot register the site '{site}': {answer}")
            self.nodes[site, key] = str(json.loads(answer)["node-id"])
            self.console.print(f"Site '{site}' is registered.")


def _nginx() -> str:
    if found := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin"):
        return found
    raise UserError("The coordinator needs nginx. On Debian: apt install nginx-light.")
