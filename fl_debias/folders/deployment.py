"""What a coordinator's folder and a site's folder hold. Both may be moved."""

import json
import socket
import tomllib
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.base.textfiles import read_text
from fl_debias.protocol.private.accounting import Budget


class CoordinatorFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        self.settings_file = self.path / "coordinator.json"
        self.authority, self.authority_key = self.path / "ca.crt", self.path / "ca.key"
        self.certificate, self.key = self.path / "server.crt", self.path / "server.key"
        self.proxy_config = self.path / "nginx.conf"
        self.registry = self.path / "sites"

    @classmethod
    def open(cls, path: Path) -> "CoordinatorFolder":
        folder = cls(path)
        if not folder.settings_file.is_file():
            raise UserError(f"{path} is not a coordinator's folder. `fl-debias deploy` makes one.")
        return folder

    def port(self, name: str) -> int:
        return int(storage.read_json(self.settings_file)[name])

    def is_private(self) -> bool:
        return bool(storage.read_json(self.settings_file).get("private"))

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

    def peers(self) -> dict[str, str]:
        """The public key of each site that this one may share a secure sum with, and its own."""
        lines = read_text(self.peers_file, 1 << 20).splitlines()
        return dict(_named_key(line) for line in lines if line.strip())

    def write_peers(self, peers: dict[str, str]) -> None:
        lines = (f"{key} {name}\n" for name, key in sorted(peers.items()))
        storage.write_bytes(self.peers_file, "".join(lines).encode())

    def address(self) -> str:
        return str(storage.read_json(self.settings_file)["address"])

    def node(self) -> "NodeConfig":
        try:
            values = tomllib.loads(read_text(self.node_config, 1 << 16))
        except tomllib.TOMLDecodeError as error:
            raise UserError(f"{self.node_config} is not valid TOML: {error}.") from error
        if unknown := values.keys() - {"name", "data-path", "state-dir", "policy"}:
            raise UserError(f"{self.node_config} has the unknown key '{min(unknown)}'.")
        if "policy" in values:
            values["policy"] = json.dumps(values["policy"], default=str)
        return NodeConfig.of(values, self.path)


class Policy(BaseModel):
    """A site that has one runs only its installed code."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    secure: bool = True
    min_sites: int = Field(default=3, ge=3, alias="min-sites")  # in each secure sum, with this one
    modules: list[str] = []  # each is MODULE, or MODULE:ATTRIBUTE
    transformers: list[str] = []
    epsilon: float | None = Field(default=None, gt=0, le=1000)  # for all runs together
    delta: float = Field(default=1e-5, ge=1e-12, lt=1)

    @property
    def total(self) -> Budget | None:
        return Budget(self.epsilon, self.delta) if self.epsilon else None

    @classmethod
    def of(cls, text: str) -> "Policy":
        try:
            return cls.model_validate(json.loads(text))
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, ("policy", *first["loc"])))
            raise UserError(f"The node config's {where} is wrong: {first['msg']}.") from None


@dataclass(frozen=True)
class NodeConfig:
    """What a site decides for itself."""

    name: str
    data_path: Path
    state_dir: Path
    folder: Path  # with its keys
    policy: Policy | None

    @property
    def log_file(self) -> Path:
        return self.state_dir / "log.jsonl"

    @property
    def ledger(self) -> Path:
        """The account of each run under differential privacy. No run can have this name."""
        return self.state_dir / "privacy.ledger"

    @classmethod
    def of(cls, values: dict[str, object], base: Path) -> "NodeConfig":
        for key in ("name", "data-path", "state-dir"):
            if not values.get(key):
                raise UserError(f"The node config lacks {key}.")
        data, state = (Path(str(values[key])).expanduser() for key in ("data-path", "state-dir"))
        policy = Policy.of(str(values["policy"])) if "policy" in values else None  # as JSON
        return cls(
            str(values["name"]),
            base / data,
            base / state,
            base / str(values.get("folder", "")),
            policy,
        )


def _named_key(line: str) -> tuple[str, str]:
    *key, name = ["", "", *line.strip().split(" ", 2)][-3:]
    return name, " ".join(key)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
