"""A real site's accounts under differential privacy. One that is lost is not one that is empty."""

from pathlib import Path

from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.folders.deployment import NodeConfig
from fl_debias.migration.ledger import adopt_account
from fl_debias.protocol.private.account import DIGEST_LENGTH

_RUNS = "spent.json"  # beside the site's keys, so that it outlasts a lost or moved state folder


def account_of(node: NodeConfig, home: Path, splits: str) -> Path:
    """`splits` is a digest. A record pays for its own split, so others need another account."""
    account = node.ledger / f"{home.name}.{splits[:DIGEST_LENGTH]}.json"
    adopt_account(account, home, splits)
    sent = {path.name for path in node.state_dir.glob("*/clients/*/released/*")}
    kept = {path.stem for path in node.ledger.glob("*.json")}
    runs = {name.rpartition(".")[0] for name in kept}
    if lost := (sent - kept) | (set(_runs(node)) - runs):
        raise UserError(
            f"its privacy ledger lacks the account of {min(lost)}, so it cannot tell what it has "
            f"spent. Its operator must restore {node.ledger.name} from a backup."
        )
    return account


def note_spending(node: NodeConfig) -> None:
    """After a charge."""
    runs = sorted({path.stem.rpartition(".")[0] for path in node.ledger.glob("*.json")})
    if (node.folder / "node.toml").exists() and runs != _runs(node):
        storage.write_json(node.folder / _RUNS, {"runs": runs})


def _runs(node: NodeConfig) -> list[str]:
    path = node.folder / _RUNS
    return storage.read_json(path)["runs"] if path.exists() else []
