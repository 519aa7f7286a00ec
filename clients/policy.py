"""What a site with a [policy] refuses. Each check comes before anything leaves the site."""

import io
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.config.model import Config
from fl_debias.data.dataset import Shard
from fl_debias.folders.deployment import NodeConfig, Policy
from fl_debias.launch.bundle import package_folder
from fl_debias.privacy_checks import require_small_delta
from fl_debias.protocol.envelopes import Briefing
from fl_debias.protocol.private.account import Account, cost_of_all
from fl_debias.protocol.private.accounting import Budget

_PACKAGES = ("bise_pruning", "fl_debias", "strategies", "clients")
_FLOWERS_OWN = ("pyproject.toml", ".info/CONTENT")


def require_allowed(policy: Policy, config: Config, briefing: Briefing) -> None:
    """Before the data is read or a model is built, either of which may import or download."""
    if policy.secure and not config.privacy.secure:
        raise UserError("its policy demands secure sums. Start the run with privacy.secure=true.")
    if policy.epsilon and not config.privacy.is_private:
        raise UserError("its policy demands differential privacy. Set privacy.epsilon.")
    # Any setting may come to name code, but for those that name columns, values and sites.
    settings = config.model_dump(mode="json", exclude={"data", "sites", "preset"})
    for name in _texts([config.data.name, settings]):
        if (
            ":" in name
            and not name.startswith("/")
            and {name, name.partition(":")[0]}.isdisjoint(policy.modules)
        ):
            raise UserError(f"its policy does not list {name!r} among its modules.")
    for source in (
        config.model.checkpoint if config.model.name == "transformer" else None,
        config.data.tokenizer,
        (briefing.agreed or {}).get("encoding", {}).get("tokenizer"),
    ):
        if source is not None and source not in policy.transformers:
            raise UserError(f"its policy does not list {source!r} among its transformers.")


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)
    elif isinstance(value, str):
        yield value


def require_no_identifiers(config: Config, shard: Shard) -> None:
    """The names of labels and bias values leave the site, and the server picks those columns."""
    columns = {f"bias {name!r}": column for name, column in shard.dataset.biases.items()}
    if not config.data.classes:
        columns["label"] = shard.dataset.labels
    for role, column in columns.items():
        rows = np.bincount(column.codes[column.codes >= 0])
        if 2 * rows[rows < 3].sum() > rows.sum():
            raise UserError(f"its policy forbids showing the {role}: its values single out rows.")


def require_budget(node: NodeConfig, config: Config, shard: Shard, account: Path) -> None:
    """A run that has not begun must fit whole, so that none stops halfway with nothing to show."""
    if (total := _total(node)) is None or account.exists():
        return
    require_small_delta(total.delta, len(shard.dataset), "its policy's delta")
    left, run = total.allowance - cost_of_all(node.ledger, total), config.privacy.budget
    if total.need_of(run) > left * (1 + 1e-9):
        most = math.floor(100 * total.largest_run(left, run.delta)) / 100
        rest = f"There is room for privacy.epsilon={most:g}." if most else "All of it is spent."
        raise UserError(
            f"privacy.epsilon={run.epsilon:g} would exceed its policy's total of "
            f"{total.epsilon:g} over all runs. {rest}"
        )


def require_within_total(node: NodeConfig, account: Account) -> None:
    """`account` holds a release that is not yet on the disk."""
    if total := _total(node):
        others = cost_of_all(node.ledger, total, but=account.path)
        if not others + account.cost(total) <= total.allowance:
            raise UserError(f"its policy's total epsilon of {total.epsilon:g} is spent.")


def _total(node: NodeConfig) -> Budget | None:
    return node.policy.total if node.policy else None


def require_installed(bundle: bytes) -> None:
    """The bundle is never run. But a server with other code may mean other things."""
    installed: dict[str, Path] = {}
    for folder in map(package_folder, _PACKAGES):
        installed |= {p.relative_to(folder.parent).as_posix(): p for p in folder.rglob("*.*")}
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        odd = {name for name in installed if name.endswith(".py")} - set(archive.namelist())
        for entry in archive.infolist():
            own = installed.get(entry.filename)
            fits = (
                own is not None and own.stat().st_size == entry.file_size
            )  # or it is not unpacked
            if not (own and fits and own.read_bytes() == archive.read(entry)):
                odd.add(entry.filename)
    if odd := odd.difference(_FLOWERS_OWN):
        raise UserError(
            f"its policy allows only its installed code, and the run's bundle differs in "
            f"{min(odd)[:200]!r}. Install the same version of fl-debias everywhere."
        )
