"""Meet the clients: agree on a schema and count the groups, or see that nothing has changed."""

from dataclasses import asdict
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Schema, natural_order
from fl_debias.data.inputs.aggregates import standardisation
from fl_debias.preflight import rehearse_own_code, require_runnable, roles
from fl_debias.protocol.privacy import require_crowds
from fl_debias.protocol.releases import Estimate
from fl_debias.protocol.requests import Sizes
from fl_debias.protocol.startup import (
    CountGroups,
    Describe,
    Description,
    Findings,
    Histograms,
    Measure,
)
from fl_debias.startup.differences import require_same_units
from fl_debias.startup.figures import Pooled, figures_of, measured_in
from fl_debias.startup.schema import Agreement
from strategies.phases.private.budget import measures_values
from strategies.phases.private.estimates import group_sizes
from strategies.session import Session


def meet(session: Session) -> None:
    """A run keeps the roster that it began with."""
    config, folder, federation = session.config, session.folder, session.federation
    roster = storage.read_json(folder.roster_file) if folder.roster_file.exists() else {}
    # Real sites watch their own data, so such a run can resume while some are away.
    is_known = bool(roster) and folder.sites_file.exists()
    federation.transport.wait(
        is_known, lambda n: session.show_progress("sites", n, len(config.sites))
    )
    told = federation.introduce(None if is_known else 1)
    told = {name: told[name] for name in natural_order(told)}
    if not roster:
        storage.write_json(folder.roster_file, _roster(session, told))
        return
    sizes = roster["sizes"] | roster.get("sizes_as_read", {})
    if any(own["sizes"] != sizes.get(name) for name, own in told.items()):
        _changed("sizes")
    _settle(session, Schema(**roster["schema"]), roster["sizes"])
    session.counts = torch.tensor(roster["counts"])
    if not (is_known or config.privacy.is_private):
        _require_same_figures(session, next(iter(told.values()))["inputs"])


def _roster(session: Session, told: dict[str, Json]) -> Json:
    config, folder, given = session.config, session.folder, session.folder.given()
    as_read = {name: own["sizes"] for name, own in told.items()}
    _assign_roles(session, as_read)
    if any(own.get("vouchers") for own in told.values()):
        told = _with_names(session, told)
    agreement = Agreement(told, config, given.schema if given else None)
    _settle(session, form := agreement.form(), as_read)
    if config.privacy.is_private:
        _prepare_to_spend(session, told)

    def ask(request: Measure | Histograms) -> Estimate:
        asked = list(told) if isinstance(request, Measure) else session.members + session.late
        return session.release(request, "values", "Measuring", asked, quorum=1)

    schema = (agreement.through_noise if config.privacy.is_private else agreement.exactly)(
        form, ask
    )
    sizes = _compared(session, agreement, as_read)
    if left_out := sum(map(sum, as_read.values())) - sum(map(sum, sizes.values())):
        agreement.notes.append(
            f"Warning: {left_out:,} rows are left out, since too few people hold their labels for "
            "them to be named. To use them, list all the classes in data.classes."
        )
    _settle(session, schema, sizes)
    session.counts = _count_groups(session)
    if config.is_deployed and not (config.privacy.is_private or given):
        require_runnable(config, schema, sizes, session.counts)  # a simulation was, before it began
        rehearse_own_code(config, schema)
    if config.is_deployed:
        storage.write_json(folder.sites_file, {"descriptions": told})
    if notes := [note for note in agreement.notes if note not in folder.notes()]:
        storage.write_json(folder.notes_file, {"notes": folder.notes() + notes})
    roster = {"schema": asdict(schema), "sizes": sizes, "counts": session.counts.tolist()}
    return roster | {"sizes_as_read": {k: own for k, own in as_read.items() if own != sizes[k]}}


def _assign_roles(session: Session, sizes: dict[str, list[int]]) -> None:
    config = session.config
    members, session.late, session.held_out = roles(sizes, config.late_clients)
    session.members = session.debiasers = sorted(members, key=lambda name: -sizes[name][0])
    if config.privacy.secure:
        require_crowds(len(sizes), len(session.held_out), len(session.late), config.participation)


def _settle(session: Session, schema: Schema, sizes: dict[str, list[int]]) -> None:
    _assign_roles(session, sizes)
    session.federation.agree(schema, {name: Sizes(*own) for name, own in sizes.items()})


def _with_names(session: Session, told: dict[str, Json]) -> dict[str, Json]:
    """With each other's vouchers, the clients name the values that they share."""
    question = Describe({name: own["vouchers"] for name, own in told.items()})
    again: dict[str, Json] = {}

    def note(asked: str, answer: Description) -> None:
        again[answer.name] = answer.data | {"vouchers": []}

    session.federation.gather(question, session.federation.addresses(), "Start-up", note, 1)
    return {name: again[name] for name in told}


def _prepare_to_spend(session: Session, told: dict[str, Json]) -> None:
    config, form = session.config, session.federation.schema
    if form.task.reads == "numbers" and not measures_values(config):
        raise UserError("privacy.epsilon plans its budget from the settings: set data.task=number.")
    if config.is_deployed:
        require_runnable(config, form, session.federation.sizes, torch.ones(form.group_shape))
        # From here on the server keeps its secure sums, so that none is paid for twice.
        storage.write_json(session.folder.sites_file, {"descriptions": told})


def _compared(
    session: Session, agreement: Agreement, sizes: dict[str, list[int]]
) -> dict[str, list[int]]:
    """Each client holds its numbers against the sums. Returns the sizes of what they use."""
    config, found = session.config, dict[str, Findings]()
    may_leave_out = config.data.is_own and (config.is_deployed or config.privacy.secure)
    if agreement.comparison.columns or (may_leave_out and not config.privacy.is_private):
        session.federation.gather(agreement.comparison, [*sizes], "Start-up", found.__setitem__, 1)
    require_same_units({name: found[name].factors for name in sizes if found}, config.data)
    agreement.notes += [
        f"Site '{name}' has {own.notes} {'note' if own.notes == 1 else 'notes'} on its data, which "
        "only its own report shows."
        for name, own in sorted(found.items())
        if own.notes
    ]
    is_told = found and not config.privacy.is_private
    return {name: list(found[name].sizes) for name in sizes} if is_told else sizes


def _count_groups(session: Session) -> Tensor:
    schema = session.federation.schema
    request = CountGroups(answers=len(schema.task.tables(torch.empty(schema.group_shape))))
    sums, variance, _ = session.release(request, "groups", "Counting", quorum=1)
    return group_sizes(sums["rows"], variance["rows"] ** 0.5) if variance["rows"] else sums["rows"]


def _require_same_figures(session: Session, inputs: Json) -> None:
    """Simulated clients read the user's files anew in each sitting."""
    if not torch.equal(_count_groups(session), session.counts):
        _changed("counts")
    scales, categories = measured_in(session.federation.schema.encoding)
    scales = {key: scales[key] for key in figures_of(inputs)[1] if key in scales}  # not pixels'
    if session.folder.given() or not (scales or categories):
        return
    request = Measure(counted=categories, measured=list(scales), attributes=[])
    sums = session.release(request, "values", "Measuring", list(session.federation.sizes), 1).sums
    pooled = Pooled.of(request, sums)
    for key, (mean, deviation) in scales.items():
        now = standardisation([pooled.moments[key]])[1:]
        if not np.allclose(now, (mean, deviation), 0, 1e-12 * (abs(mean) + deviation)):
            _changed(key.replace("/", " "))
    if not sums["counts"].all():
        _changed("categories")


def _changed(what: str) -> NoReturn:
    raise UserError(f"The clients' data has changed since this run began (its {what}).")
