"""What a real site refuses. Each check comes before anything leaves the site."""

import io
import math
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.config.model import OPERATIONAL, Config
from fl_debias.data.backbones.files import DEFAULT_BACKBONES
from fl_debias.data.dataset import Shard
from fl_debias.folders.approvals import Approvals
from fl_debias.folders.deployment import NodeConfig, Offers, Policy
from fl_debias.launch.bundle import installed_files
from fl_debias.privacy_checks import require_small_delta
from fl_debias.protocol.envelopes import Briefing
from fl_debias.protocol.private.account import Account, cost_of_all

_FLOWERS_OWN = ("pyproject.toml", ".info/CONTENT")


def require_allowed(policy: Policy, config: Config, briefing: Briefing) -> None:
    """Before the data is read or a model is built, either of which may import or download."""
    if policy.secure and not config.privacy.secure:
        raise UserError(
            "its policy demands secure sums. Start a run with privacy.secure=true, or ask its "
            "operator to set `secure = false` under [policy] in node.toml."
        )
    if policy.epsilon and not config.privacy.is_private:
        raise UserError("its policy demands differential privacy. Set privacy.epsilon.")
    if config.data.all_test and not policy.evaluate:
        raise UserError("its policy allows no `evaluate`.")
    if policy.offers:
        _require_offered(policy.offers, config)
    # Any setting may come to name code, but for those that name columns, values and sites.
    settings = config.model_dump(mode="json", exclude={"data", "sites", "preset"})
    settings["model"].pop("pretrained")
    for name in _texts([config.data.name, settings]):
        if (
            ":" in name
            and not name.startswith("/")
            and {name, name.partition(":")[0]}.isdisjoint(policy.modules)
        ):
            raise UserError(f"its policy does not list {name!r} among its modules.")
    model, data = config.model, config.data
    named = model.checkpoint if model.name == "transformer" else model.backbone
    agreed = _pretrained_in((briefing.agreed or {}).get("encoding", {}))
    for source in filter(None, (named, data.backbone, data.tokenizer, *agreed)):
        if source not in (*policy.pretrained, *DEFAULT_BACKBONES):
            raise UserError(f"its policy does not list {source!r} among its pretrained models.")


def _pretrained_in(encoding: Json) -> Iterator[str | None]:
    yield encoding.get("tokenizer")
    yield encoding.get("backbone", {}).get("name")
    for part in encoding.get("parts", {}).values():
        yield from _pretrained_in(part)


def _require_offered(offers: Offers, config: Config) -> None:
    """Of the columns that no setting names, the site's reader leaves out those not offered."""
    data = config.data
    labels = [] if data.label in (None, *offers.label) else str(data.label).split(",")
    named: dict[str, Sequence[str | None]] = {
        "label": [name.strip() for name in labels],
        "features": [data.text, data.image, *data.features],
        "bias": data.bias,
        "audit": data.audit,
        "group": [data.group],
        "split": [data.split],
    }
    for role, columns in named.items():
        for column in columns:
            if column is not None and column not in getattr(offers, role):
                raise UserError(f"its policy does not offer the column {column!r} as {role}.")


def is_approved(node: NodeConfig, briefing: Briefing) -> bool:
    settings = {key: own for key, own in briefing.config.items() if key not in OPERATIONAL}
    return Approvals(node.state_dir).admits(str(briefing.identity), settings)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)
    elif isinstance(value, str):
        yield value


def require_budget(node: NodeConfig, config: Config, shard: Shard, account: Path) -> None:
    """A run that has not begun must fit whole, so that none stops halfway with nothing to show."""
    if (total := node.policy.total) is None or account.exists():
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
    if total := node.policy.total:
        others = cost_of_all(node.ledger, total, but=account.path)
        if not others + account.cost(total) <= total.allowance:
            raise UserError(f"its policy's total epsilon of {total.epsilon:g} is spent.")


def require_installed(bundle: bytes) -> None:
    """The bundle is never run. But a server with other code may mean other things."""
    installed = installed_files()
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        odd = {name for name in installed if name.endswith(".py")} - set(archive.namelist())
        for entry in archive.infolist():
            own = installed.get(entry.filename)
            # One of another size is not unpacked.
            if not (
                own
                and own.stat().st_size == entry.file_size
                and own.read_bytes() == archive.read(entry)
            ):
                odd.add(entry.filename)
    if odd := odd.difference(_FLOWERS_OWN):
        raise UserError(
            f"it runs only its installed code, and the run's bundle differs in "
            f"{min(odd)[:200]!r}. Install the same version of fl-debias everywhere."
        )
