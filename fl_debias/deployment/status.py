"""`status`: of a run, a coordinator or a site."""

import base64
import datetime
import ssl
from collections.abc import Iterator
from pathlib import Path

import httpx
from cryptography import x509
from rich.console import Console

from fl_debias.base import storage
from fl_debias.base.console import print_table
from fl_debias.base.errors import RunError
from fl_debias.deployment.keys import as_pem
from fl_debias.deployment.serve import trust
from fl_debias.folders.approvals import Approvals
from fl_debias.folders.deployment import CoordinatorFolder, SiteFolder
from fl_debias.launch import state
from fl_debias.launch.bundle import installed_version
from fl_debias.launch.guard import SITES_ROUTE
from fl_debias.launch.superlink import Link

NEAR_DAYS = 60
_SILENT_SECONDS = 40  # even a busy site sends a heartbeat more often


def print_status(console: Console, path: Path) -> None:
    if (coordinator := CoordinatorFolder(path)).settings_file.is_file():
        if coordinator.is_serving():
            console.print(f"The coordinator is serving, with version {installed_version()}.")
            rows = [["site", "state", "version"], *_sites(coordinator)]
            print_table(console, rows, numbers=False)
        else:
            console.print(f"The coordinator is not running: fl-debias serve {path}")
        lines = list(_coordinator_notes(coordinator))
    elif (site := SiteFolder(path)).settings_file.is_file():
        lines = list(_site_notes(site))
    else:
        lines = state.describe(path)
    console.print("\n".join(map(printable, lines)))


def printable(text: str) -> str:
    """Another machine's text must not steer the terminal, or pass for a line of ours."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _sites(coordinator: CoordinatorFolder) -> Iterator[list[str]]:
    seen, own = _seen(coordinator), installed_version()
    for name, key in coordinator.sites().items():
        seconds, version = seen.get(base64.b64encode(as_pem(key)).decode(), (None, ""))
        if seconds is None:
            yield [name, "not connected", ""]
        else:
            now = "connected" if seconds < _SILENT_SECONDS else f"silent for {seconds:.0f} s"
            differs = f"{version or 'an older one'}: not the coordinator's"
            yield [name, now, version if version == own else printable(differs)]


def _seen(coordinator: CoordinatorFolder) -> dict[str, tuple[float, str]]:
    try:
        with httpx.Client(
            verify=ssl.create_default_context(cafile=coordinator.authority), trust_env=False
        ) as client:
            url = f"https://{Link.of(coordinator).address}{SITES_ROUTE}"
            return client.get(url, auth=(coordinator.secret(), "")).raise_for_status().json()
    except httpx.HTTPError as error:
        ends = _ending(coordinator.certificate, "The server's certificate", "Repeat `deploy`.")
        raise RunError(f"The coordinator does not answer: {error}. {ends}") from error


def _coordinator_notes(coordinator: CoordinatorFolder) -> Iterator[str]:
    renew = "Repeat `fl-debias deploy`, and restart the coordinator."
    yield _ending(coordinator.certificate, "The server's certificate", renew)
    yield _authority(coordinator.authority)
    for name in coordinator.sites():
        if (
            key := SiteFolder(coordinator.path.parent / "sites" / storage.file_name(name)).key
        ).exists():
            yield f"The coordinator can pose as '{name}', since it holds {key}."


def _site_notes(site: SiteFolder) -> Iterator[str]:
    node = site.node()
    serving = "is serving" if state.is_held(site.lock_file) else "is not running"
    yield f"The site '{node.name}' {serving}, with version {installed_version()}."
    yield from trust(site).splitlines()
    yield _authority(site.authority)
    if waiting := Approvals(node.state_dir).waiting():
        yield f"Runs that wait: {len(waiting)}. `fl-debias approve {site.path}` shows them."


def _authority(certificate: Path) -> str:
    renew = "Delete the coordinator's ca.crt, repeat `fl-debias deploy`, and hand out the new one."
    return _ending(certificate, "The authority's certificate", renew)


def _ending(certificate: Path, name: str, advice: str) -> str:
    end = x509.load_pem_x509_certificate(certificate.read_bytes()).not_valid_after_utc
    days = (end - datetime.datetime.now(datetime.UTC)).days
    if days > NEAR_DAYS:
        return f"{name} lasts until {end:%Y-%m-%d}."
    return f"{name} {'has ended' if days < 0 else f'ends in {days} days'}. {advice}"
