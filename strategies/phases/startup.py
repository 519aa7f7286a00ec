"""Meet the clients: agree on a schema, count the groups, and see that nothing has changed."""

from dataclasses import asdict
from typing import Any, NoReturn

import numpy as np
import torch

from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.agreement import agree
from fl_debias.data.dataset import Schema, natural_order
from fl_debias.preflight import rehearse_own_code, require_runnable, roles
from fl_debias.protocol.privacy import require_crowds
from fl_debias.protocol.requests import Sizes
from fl_debias.protocol.startup import CountGroups
from fl_debias.protocol.statistics import Measure, with_figures
from strategies.session import Session


def introduce(session: Session) -> tuple[dict[str, Json], Json]:
    """Settle who does what. Returns the descriptions, and what real sites said at the start."""
    config, folder, federation = session.config, session.folder, session.federation
    # That lets the run resume while some of them are away.
    known = storage.read_json(folder.sites_file) if folder.sites_file.exists() else {}
    federation.transport.wait(
        bool(known), lambda n: session.show_progress("sites", n, len(config.sites))
    )
    heard = known.get("descriptions", {}) | federation.introduce(None if known else 1)
    descriptions = {name: heard[name] for name in natural_order(heard)}
    sizes = {name: own["sizes"] for name, own in descriptions.items()}
    members, session.late, session.held_out = roles(sizes, config.late_clients)
    session.members = session.debiasers = sorted(members, key=lambda name: -sizes[name][0])
    if config.privacy.secure:
        require_crowds(len(sizes), len(session.held_out), len(session.late), config.participation)
        if known and descriptions != known["descriptions"]:
            changed("description")
    return descriptions, known


def meet(session: Session) -> None:
    config, folder, federation = session.config, session.folder, session.federation
    descriptions, known = introduce(session)
    is_known, sizes = bool(known), {name: own["sizes"] for name, own in descriptions.items()}
    said: Json = {"descriptions": descriptions}
    if config.privacy.secure:
        said["pooled"] = known["pooled"] if is_known else _pooled(session, descriptions)
        descriptions = _with_figures(descriptions, said["pooled"])
    schema = agree(descriptions, config.data)
    roster = storage.read_json(folder.roster_file) if folder.roster_file.exists() else {}
    if roster and _is_alike(asdict(schema), roster["schema"]):
        schema = Schema(**roster["schema"])
    federation.agree(schema, {name: Sizes(*own) for name, own in sizes.items()})

    if is_known:
        session.counts = torch.tensor(roster["counts"])
    else:
        session.counts = federation.total(CountGroups(), session.members, "Counting", 1).sums.train
    if config.is_deployed:  # a simulation was checked before it started
        require_runnable(config, schema, sizes, session.counts)
        rehearse_own_code(config, schema)

    now = {"schema": asdict(schema), "sizes": sizes, "counts": session.counts.tolist()}
    if not roster:
        storage.write_json(folder.roster_file, now)
    for key, value in roster.items():
        if now[key] != value:
            changed(key)
    if config.is_deployed and not is_known:
        storage.write_json(folder.sites_file, said)


def _pooled(session: Session, descriptions: dict[str, Json]) -> Json:
    """The names alone show whether the clients agree. Only then are their figures added."""
    federation, sizes = session.federation, {k: Sizes(*d["sizes"]) for k, d in descriptions.items()}
    federation.agree(agree(_with_figures(descriptions, None), session.config.data), sizes)
    request = Measure.of(own["inputs"] for own in descriptions.values())
    if not (request.counted or request.measured):
        return {}
    sums, heard = federation.total(request, list(sizes), "Measuring", 1)
    return request.pooled(sums, federation.rows(heard).train)


def _with_figures(descriptions: dict[str, Json], pooled: Json | None) -> dict[str, Json]:
    return {
        name: own | {"inputs": with_figures(own["inputs"], None if at else pooled)}
        for at, (name, own) in enumerate(descriptions.items())
    }


def _is_alike(one: Any, other: Any, margin: Any = None) -> bool:
    """But for the last bits of means and deviations, which the first release rounded otherwise."""
    if one == other:
        return True
    if margin is not None:
        return np.shape(one) == np.shape(other) and np.allclose(one, other, 0, margin)
    if not (isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys()):
        return False
    margins = {}
    if isinstance(one.get("has_gaps"), bool) or one.get("kind") in ("vector", "image"):
        size = np.abs(one["mean"]) + one["deviation"]
        margins = dict.fromkeys(("mean", "deviation"), 1e-12 * size)
    return all(_is_alike(one[key], other[key], margins.get(key)) for key in one)


def changed(what: str) -> NoReturn:
    raise UserError(f"The clients' data has changed since this run began (its {what}).")
