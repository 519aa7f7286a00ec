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

import httpx
from filelock import FileLock, Timeout
from rich.console import Console

from fl_debias.base import storage
from fl_debias.base.errors import RunError, UserError
from fl_debias.deployment.keys import as_pem, public_half, require_private
from fl_debias.folders.deployment import CoordinatorFolder, SiteFolder
from fl_debias.launch import superlink
from fl_debias.launch.internals import Registry
from fl_debias.launch.processes import ProcessTree
from fl_debias.migration.site_state import remember_crowds
from fl_debias.protocol.private.account import cost_of_all

RETRY_SECONDS = 5


def serve(path: Path, executor: str, console: Console) -> None:
    """Until interrupted. When one of its processes ends, all are started again."""
    attempt: Callable[[ProcessTree], None]
    if (site := SiteFolder(path)).settings_file.is_file():
        ready(site)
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
    try:
        lock = FileLock(site.lock_file).acquire(timeout=1)
    except Timeout:
        raise UserError(f"{path} is already being served.") from None
    with lock, contextlib.suppress(KeyboardInterrupt):
        while True:
            try:
                with ProcessTree(None) as tree:
                    attempt(tree)
            except RunError as error:
                console.print(f"{error} Trying again in {RETRY_SECONDS} s.")
            time.sleep(RETRY_SECONDS)


def ready(site: SiteFolder) -> None:
    """Check that it can work, and prepare its state folder."""
    require_private(site.key)
    node = site.node()
    if not node.data_path.exists():
        raise UserError(f"There is no {node.data_path}. Set data-path in {site.node_config}.")
    if node.policy.secure:
        if not site.peers_file.is_file():
            raise UserError(f"Secure sums need {site.peers_file}, which `fl-debias deploy` writes.")
        if site.peers().get(node.name) != public_half(site.key):
            raise UserError(
                f"{site.peers_file} does not list this site's own key as '{node.name}'."
            )
        if (count := len(site.peers())) < node.policy.min_sites:
            raise UserError(
                f"Secure sums need {node.policy.min_sites} sites, and {site.peers_file.name} has "
                f"{count}. To join fewer, whose updates the coordinator then reads, set "
                f"`secure = false` under [policy] in {site.node_config}."
            )
    storage.make_private_folder(node.state_dir)
    remember_crowds(node.state_dir, node.logged())


def trust(site: SiteFolder) -> str:
    node = site.node()
    policy = node.policy
    sums = f"only secure sums over {policy.min_sites} or more sites"
    sends = sums if policy.secure else "plain replies too"
    said = f"This site runs only its installed code, and sends {sends}."
    if total := policy.total:
        cost = cost_of_all(node.ledger, total)
        spent = f"{total.epsilon_of(cost):.3g}" if cost else "none"
        if not cost and (site.path / "spent.json").exists():
            spent = "an unknown part (its ledger is lost)"
        said += f" It adds noise, and has spent {spent} of its total epsilon of {total.epsilon:g}."
    if policy.modules:
        said += f" A run may use its modules {', '.join(policy.modules)}."
    if policy.approve:
        said += " Each run waits for `fl-debias approve`."
    if site.peers_file.is_file():
        peers = sorted(site.peers().items())
        fingerprint = hashlib.sha256(json.dumps(peers).encode()).hexdigest()[:32]
        names = ", ".join(name for name, _ in peers)
        said += f"\nIts peers are {names}. Each should see this fingerprint: {fingerprint}"
    return f"{said}\nIt logs what it sends in {node.log_file}"


def _run_site(site: SiteFolder, executor: str, console: Console, tree: ProcessTree) -> None:
    console.print(f"This site connects to {site.address()}.")
    process = tree.start([sys.executable, "-P", "-m", executor, str(site.path)])
    try:
        process.wait()
    finally:
        # A site that signs off may return at once. Otherwise it is refused for up to a minute.
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
    raise RunError("The site's connection ended.")


def _check_coordinator(coordinator: CoordinatorFolder) -> None:
    require_private(coordinator.key)
    storage.make_private_folder(coordinator.path)
    coordinator.sites()
    _nginx()
    for name in ("port", "control_port"):
        try:
            socket.create_server(("127.0.0.1", coordinator.port(name))).close()
        except OSError as error:
            raise RunError(f"Cannot use port {coordinator.port(name)}: {error}") from error


def _run_coordinator(coordinator: CoordinatorFolder, console: Console, tree: ProcessTree) -> None:
    """The SuperLink keeps no database: the registry is the one record of who may connect."""
    link = superlink.Link.of(coordinator).start(
        tree,
        [
            *("--enable-supernode-auth", "--ssl-ca-certfile", str(coordinator.authority)),
            *("--ssl-certfile", str(coordinator.certificate)),
            *("--ssl-keyfile", str(coordinator.key)),
        ],
    )
    registrar = _Registrar(coordinator, console)
    registrar.follow_registry()
    proxy = tree.start([_nginx(), "-p", str(tree.scratch), "-c", str(coordinator.proxy_config)])
    console.print(f"The coordinator serves sites on port {coordinator.port('port')}.")
    while link.poll() is None and proxy.poll() is None:
        registrar.follow_registry()
        time.sleep(1)
    raise RunError(f"{'nginx' if link.poll() is None else 'The SuperLink'} stopped.")


class _Registrar:
    def __init__(self, coordinator: CoordinatorFolder, console: Console) -> None:
        self.coordinator, self.console = coordinator, console
        address = superlink.Link.of(coordinator).owners_address
        self.registry = Registry(address, coordinator.authority)
        self.nodes: dict[tuple[str, str], int] = {}  # (site, public key) -> node id
        self.complaint = ""

    def follow_registry(self) -> None:
        try:
            wanted = self.coordinator.sites().items()
        except UserError as error:  # a stray file must not end a run
            if str(error) != self.complaint:
                self.console.print(str(error))
            self.complaint = str(error)
            return
        try:
            for site, key in self.nodes.keys() - wanted:
                self.registry.remove(self.nodes.pop((site, key)))
                self.console.print(f"Site '{site}' is no longer registered.")
            for site, key in sorted(wanted - self.nodes.keys()):
                self.nodes[site, key] = self.registry.add(storage.file_name(site), as_pem(key))
                self.console.print(f"Site '{site}' is registered.")
        except httpx.HTTPError as error:  # its text may hold the secret
            cause = type(error).__name__
            raise RunError(f"Cannot register '{site}' ({cause}); see `fl-debias status`.") from None


def _nginx() -> str:
    if found := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin"):
        return found
    raise UserError("The coordinator needs nginx. On Debian: apt install nginx-light.")
