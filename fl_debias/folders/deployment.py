"""What a coordinator's folder and a site's folder hold. Both may be moved."""

import json
import socket
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.base.textfiles import read_text
from fl_debias.data.tables.rules import SiteMapping
from fl_debias.protocol.private.accounting import Budget

M = TypeVar("M", bound=BaseModel)
_OWN = ("name", "data-path", "state-dir")
_MAPPING = ("columns", "codes", "units")


class CoordinatorFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        self.settings_file = self.path / "coordinator.json"
        self.authority, self.authority_key = self.path / "ca.crt", self.path / "ca.key"
        self.certificate, self.key = self.path / "server.crt", self.path / "server.key"
        self.proxy_config = self.path / "nginx.conf"
        self.secret_file = self.path / "control.secret"  # of the SuperLink that is serving
        self.registry = self.path / "sites"

    @classmethod
    def open(cls, path: Path) -> "CoordinatorFolder":
        folder = cls(path)
        if not folder.settings_file.is_file():
            raise UserError(f"{path} is not a coordinator's folder. `fl-debias deploy` makes one.")
        return folder

    def port(self, name: str) -> int:
        return int(storage.read_json(self.settings_file)[name])

    def secret(self) -> str:
        try:
            return self.secret_file.read_text()
        except PermissionError:
            raise UserError(f"Only the user who serves {self.path} can use it.") from None
        except FileNotFoundError:
            raise UserError(f"Restart `fl-debias serve {self.path}` with this version.") from None

    def is_serving(self) -> bool:
        return is_listening(self.port("control_port"))

    def public_key_file(self, site: str) -> Path:
        return self.registry / f"{storage.file_name(site)}.pub"

    def register(self, site: str, public_key: str) -> None:
        storage.write_bytes(self.public_key_file(site), f"{public_key} {site}\n".encode())

    def sites(self) -> dict[str, str]:
        """Each registered site's public key. A key's comment is its site's name."""
        found = {}
        for path in sorted(self.registry.glob("*.pub")):
            name, key = _named_key(read_text(path, 1 << 16))
            if path != self.public_key_file(name):
                raise UserError(f"{path} was not written by `fl-debias deploy`. Add sites with it.")
            found[name] = key
        return found


class SiteFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        self.settings_file = self.path / "site.json"
        self.node_config = self.path / "node.toml"
        self.authority = self.path / "ca.crt"
        self.key, self.public_key = self.path / "node.key", self.path / "node.pub"
        self.peers_file = self.path / "peers.txt"
        self.lock_file = self.path / ".serve.lock"

    @classmethod
    def open(cls, path: Path) -> "SiteFolder":
        if not (folder := cls(path)).node_config.is_file():
            raise UserError(f"{path} is not a site's folder: it has no node.toml.")
        return folder

    def peers(self) -> dict[str, str]:
        """The public key of each site that this one may share a secure sum with, and its own."""
        lines = read_text(self.peers_file, 1 << 20).splitlines()
        return dict(_named_key(line) for line in lines if line.strip())

    def write_peers(self, peers: dict[str, str]) -> None:
        lines = (f"{key} {name}\n" for name, key in sorted(peers.items()))
        storage.write_bytes(self.peers_file, "".join(lines).encode())

    def address(self) -> str:
        return str(storage.read_json(self.settings_file)["address"])

    def values(self) -> dict[str, str]:
        """node.toml as the text that Flower's node config holds. Paths are absolute."""
        try:
            own = tomllib.loads(read_text(self.node_config, 1 << 20))
        except tomllib.TOMLDecodeError as error:
            raise UserError(f"{self.node_config} is not valid TOML: {error}.") from error
        if unknown := own.keys() - {*_OWN, *_MAPPING, "policy"}:
            raise UserError(f"{self.node_config} has the unknown key '{min(unknown)}'.")
        mapping = {key: own[key] for key in _MAPPING if key in own}
        values = {
            "policy": json.dumps(own.get("policy", {}), default=str),
            "mapping": json.dumps(mapping, default=str),
            "folder": str(self.path),
        }
        node = NodeConfig.of(own | values, self.path)
        return values | dict(zip(_OWN, map(str, (node.name, node.data_path, node.state_dir))))  # noqa: B905

    def node(self) -> "NodeConfig":
        return NodeConfig.of(dict(self.values()), self.path)


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class Offers(_Section):
    """The columns and header fields that a run may use in each role, by the federation's names."""

    label: list[str] = []
    features: list[str] = []  # also a column of texts or of images
    bias: list[str] = []
    audit: list[str] = []
    group: list[str] = []
    split: list[str] = []


class Policy(_Section):
    """Every site has one. It runs only its installed code, whatever this says."""

    secure: bool = True
    min_sites: int = Field(default=3, ge=3, alias="min-sites")  # in each secure sum, with this one
    modules: list[str] = []  # each is MODULE, or MODULE:ATTRIBUTE
    pretrained: list[str] = Field([], validation_alias=AliasChoices("pretrained", "transformers"))
    offers: Offers | None = None  # without them, every column in every role
    approve: bool = False  # each run waits for the operator
    evaluate: bool = True
    epsilon: float | None = Field(default=None, gt=0, le=1000)  # for all runs together
    delta: float = Field(default=1e-5, ge=1e-12, lt=1)

    @property
    def total(self) -> Budget | None:
        return Budget(self.epsilon, self.delta) if self.epsilon else None


@dataclass(frozen=True)
class NodeConfig:
    """What a site decides for itself."""

    name: str
    data_path: Path
    state_dir: Path
    folder: Path  # with its keys
    policy: Policy
    mapping: SiteMapping

    @property
    def log_file(self) -> Path:
        return self.state_dir / "log.jsonl"

    def logged(self) -> Iterator[storage.Json]:
        if self.log_file.exists():
            with self.log_file.open("rb") as file:
                for line in file:
                    with suppress(ValueError):  # cut short by a full disk, and so never sent
                        yield json.loads(line)

    @property
    def cache(self) -> Path:
        return self.state_dir / "cache"

    @property
    def ledger(self) -> Path:
        """The account of each run under differential privacy. No run can have this name."""
        return self.state_dir / "privacy.ledger"

    @classmethod
    def of(cls, values: dict[str, object], base: Path) -> "NodeConfig":
        for key in _OWN:
            if not values.get(key):
                raise UserError(f"The node config lacks {key}.")
        data, state = (Path(str(values[key])).expanduser() for key in ("data-path", "state-dir"))
        policy = _checked(Policy, values.get("policy"), "policy")
        mapping = _checked(SiteMapping, values.get("mapping"))
        if offers := policy.offers:
            mapping = mapping.model_copy(
                update={"features": offers.features, "audits": offers.audit}
            )
        return cls(
            str(values["name"]),
            base / data,
            base / state,
            base / str(values.get("folder", "")),
            policy,
            mapping,
        )


def _checked(model: type[M], text: object, *section: str) -> M:
    try:
        return model.model_validate(json.loads(str(text or "{}")))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, (*section, *first["loc"][:3])))
        raise UserError(f"The node config's {where} is wrong: {first['msg']}.") from None


def _named_key(line: str) -> tuple[str, str]:
    *key, name = ["", "", *line.strip().split(" ", 2)][-3:]
    return name, " ".join(key)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
