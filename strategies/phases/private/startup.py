"""Start-up: the names are public, and the scales and the groups' sizes carry noise."""

from dataclasses import asdict, replace

import torch
from torch import Tensor

from fl_debias.base import storage
from fl_debias.base.storage import Json
from fl_debias.data.agreement import agree
from fl_debias.data.dataset import Schema
from fl_debias.data.inputs.tabular import hashed_encoding
from fl_debias.preflight import require_runnable
from fl_debias.protocol.private.releases import NoisyGroups, NoisyValues
from fl_debias.protocol.requests import Sizes
from fl_debias.protocol.statistics import with_figures
from strategies.operator import Operator
from strategies.phases import startup
from strategies.phases.private import scales
from strategies.phases.private.budget import noise_for
from strategies.phases.private.estimates import estimate, group_sizes
from strategies.session import Session

_MOST_APART = 32  # an array with more channels gets one scale for all


def meet(session: Session) -> None:
    config, folder, federation = session.config, session.folder, session.federation
    descriptions, _ = startup.introduce(session)
    sizes = {name: Sizes(*own["sizes"]) for name, own in descriptions.items()}
    form = agree({name: _unmeasured(own) for name, own in descriptions.items()}, config.data)
    if not folder.roster_file.exists():
        if config.is_deployed:  # before anything is spent
            require_runnable(config, form, sizes, torch.ones(form.group_shape))
            storage.write_json(folder.sites_file, {"descriptions": descriptions})
        federation.agree(form, sizes)
        schema = replace(form, encoding=_encoding(session, form.encoding))
        request = NoisyGroups(noise=noise_for(config, "groups"))
        found = estimate(session, request, "Counting", quorum=1)
        counts = group_sizes(found.sums["rows"], found.deviation).tolist()
        now = {"schema": asdict(schema), "sizes": sizes, "counts": counts, "form": asdict(form)}
        storage.write_json(folder.roster_file, now)

    roster = storage.read_json(folder.roster_file)
    if roster["form"] != asdict(form) or roster["sizes"].keys() != sizes.keys():
        startup.changed("description")
    federation.agree(Schema(**roster["schema"]), sizes)
    session.counts = torch.tensor(roster["counts"])
    if config.debiases and config.bise.where == "central":
        session.operator = Operator(folder, federation.schema, None)


def _unmeasured(description: Json) -> Json:
    """With a stand-in for the categories, which no client names."""
    inputs = dict(description["inputs"])
    if "categorical" in inputs:
        inputs["categorical"] = {column: [""] for column in inputs["categorical"]}
    return description | {"inputs": with_figures(inputs)}


def _encoding(session: Session, form: Json) -> Json:
    if session.config.data.name == "table":
        columns = sorted(form["numeric"])
        found = _scales(session, [f"The column '{name}'" for name in columns])
        return hashed_encoding(dict(zip(columns, found, strict=True)), sorted(form["categorical"]))
    if session.config.data.name == "arrays":
        channels = form["shape"][0]
        names = (
            [f"Input {at}" for at in range(channels)] if channels <= _MOST_APART else ["The array"]
        )
        means, deviations = zip(*_scales(session, names) * (channels // len(names)), strict=True)
        return form | {"mean": list(means), "deviation": list(deviations)}
    return form


def _scales(session: Session, names: list[str]) -> list[scales.Scale]:
    def count(edges: Tensor) -> tuple[Tensor, float]:
        request = NoisyValues(edges=edges, noise=noise_for(session.config, "values"))
        found = estimate(session, request, "Measuring", quorum=1)
        return found.sums["rows"], found.deviation / request.gain("rows")

    found = scales.measure(len(names), count) if names else []
    notes = [
        f"{name} has too few values to be measured through the noise, and is not scaled."
        for name, own in zip(names, found, strict=True)
        if own is None
    ]
    storage.write_json(session.folder.notes_file, {"notes": notes})
    return [own or (0.0, 1.0) for own in found]
