"""`deploy` and `keygen`: from a host name and site names to the folders that `serve` runs."""

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.deployment import keys, templates
from fl_debias.folders.deployment import CoordinatorFolder, SiteFolder

DEFAULT_PORT = 8443
MAX_SITES = 200
_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = re.fullmatch(r"(?:\[(.+)\]|([^:]+))(?::([0-9]{1,5}))?", text.strip().lower())
        host = (match[1] or match[2]) if match else ""
        is_name = len(host) < 254 and re.fullmatch(rf"({_LABEL}\.)*(?![0-9]+$){_LABEL}", host)
        if not match or not (is_name or _ip(host)) or not 0 < int(match[3] or 1) < 65536:
            raise UserError(f"'{text}' is not a host name or address, such as fl.example.org:8443.")
        if (ip := _ip(host)) and ip.is_unspecified:
            raise UserError(f"Give the address at which sites reach the coordinator, not {host}.")
        return cls(host, int(match[3] or DEFAULT_PORT))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def loopback(self) -> str | None:
        ip = _ip("127.0.0.1" if self.host == "localhost" else self.host)
        return str(ip) if ip and ip.is_loopback else None

    @property
    def listeners(self) -> list[str]:
        """A rehearsal on loopback stays there. Any other host may be behind address translation."""
        if self.loopback:
            return [str(Address(self.loopback, self.port))]
        return [f"[::]:{self.port}" if ":" in self.host else str(self.port)]


def deploy(
    host: str, entries: Sequence[str], out: Path, control_port: int | None = None
) -> dict[str, SiteFolder]:
    """Each entry is NAME=KEY.pub, or NAME for a site that is registered or only rehearsed.

    Repeated, it adds sites and keeps every site's key.
    """
    address, sites = Address.parse(host), _read_sites(entries)
    coordinator = CoordinatorFolder(out / "coordinator")
    is_new = not coordinator.settings_file.exists()
    if is_new and (out.is_file() or any(out.glob("*"))):
        raise UserError(f"{out} already exists and is not a deployment. Choose another --out.")
    if control_port is None:
        control_port = address.port + 1 if is_new else coordinator.port("control_port")
    if control_port == address.port or not 0 < control_port < 65536:
        raise UserError("--control-port must be a port of its own, from 1 to 65535.")
    registered = coordinator.sites()
    given = list((registered | {name: key for name, key in sites.items() if key}).values())
    if len(set(given)) < len(given):
        raise UserError("Two sites have the same public key. Each needs its own.")
    for name, key in sites.items():
        if not (key or name in registered or address.loopback):
            raise UserError(
                f"'{name}' must make its own key, or the coordinator could pose as it. Run "
                f"`fl-debias keygen FOLDER` at the site, and name it here as {name}=node.pub."
            )
    folders = {name: SiteFolder(out / "sites" / storage.file_name(name)) for name in sites}

    settings = {"address": str(address), "port": address.port, "control_port": control_port}
    storage.make_private_folder(coordinator.path)
    storage.write_json(coordinator.settings_file, settings)
    if not coordinator.authority.exists():
        keys.make_authority(coordinator.authority, coordinator.authority_key)
    keys.make_server_certificate(
        coordinator.certificate, coordinator.key, address.host, coordinator.authority_key
    )
    _write(coordinator.proxy_config, templates.nginx_config(address.listeners, control_port))
    _write(
        coordinator.path / "fl-debias-coordinator.service", templates.systemd_unit("coordinator")
    )

    for name, folder in folders.items():
        public_key = sites[name] or registered.get(name) or _own_key(folder)
        coordinator.register(name, public_key)
        storage.write_json(folder.settings_file, {"address": str(address)})
        storage.write_bytes(folder.authority, coordinator.authority.read_bytes())
        _write(folder.path / "fl-debias-site.service", templates.systemd_unit("site"))
        if not folder.node_config.exists():
            _write(folder.node_config, templates.node_config(name))
    peers = coordinator.sites()
    for name in peers:
        if (folder := SiteFolder(out / "sites" / storage.file_name(name))).path.is_dir():
            folder.write_peers(peers)
    return folders


def make_site_key(folder: SiteFolder) -> str:
    if not folder.path.exists():
        storage.make_private_folder(folder.path)
    public_key = keys.make_node_key(folder.key)
    _write(folder.public_key, f"{public_key}\n")
    return public_key


def _own_key(folder: SiteFolder) -> str:
    if folder.key.exists():
        return keys.read_public_key(folder.public_key)
    return make_site_key(folder)


def _read_sites(entries: Sequence[str]) -> dict[str, str | None]:
    if len(entries) > MAX_SITES:
        raise UserError(f"There are {len(entries):,} sites; the limit is {MAX_SITES:,}.")
    sites: dict[str, str | None] = {}
    for entry in entries:
        name, _, key = entry.partition("=")
        if not (0 < len(name) <= 200 and name.isprintable() and name == name.strip()):
            raise UserError(f"{name!r} cannot be a site's name.")
        if name.endswith(","):
            raise UserError(f"'{name}' ends in a comma. Separate the sites with spaces.")
        if name in sites:
            raise UserError(f"The site '{name}' is named twice.")
        sites[name] = keys.read_public_key(Path(key).expanduser()) if "=" in entry else None
    return sites


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return None if "%" in host else ipaddress.ip_address(host)
    except ValueError:
        return None


def _write(path: Path, text: str) -> None:
    storage.write_bytes(path, text.encode())
