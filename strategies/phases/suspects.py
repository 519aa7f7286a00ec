"""With no bias named, rank what may be a shortcut, and pick one for BISE."""

import shlex

import torch
from torch import Tensor

from bise_pruning.errors import BiseError
from bise_pruning.graph.analysis import find_structure
from fl_debias.base import seeds
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors, snapshot
from fl_debias.data.dataset import Schema
from fl_debias.data.forms.datasets import BY_KEY
from fl_debias.data.settings import DataSettings
from fl_debias.debiasing import suspects
from fl_debias.folders.checkpoints import Checkpoint
from fl_debias.models.build import example_inputs
from fl_debias.models.split import SplitModel
from fl_debias.protocol.suspects import CLUSTERS, Cluster, Evidence, Examine, TakeAsBias
from strategies.phases.identifier import count_stand_ins
from strategies.session import Session

_SITE = "(site)"
_FEWEST, _MOST, _STEPS = 8, 32, 10


def search(session: Session, untrained: SplitModel, model: SplitModel) -> None:
    folder, federation, first = session.folder, session.federation, snapshot(untrained)
    centres = _centres(session, first, model.head.in_features)
    if (found := folder.result("suspects")) is None:
        request = Examine(first, centres, snapshot(model))
        evidence, _ = federation.total(request, session.members, "Looking for shortcuts")
        found = _ranked(evidence, federation.schema, session.config.data)
    taken = _taken(session, found["suspects"], model, bool(len(centres)))
    folder.write_result("suspects", found | {"taken": taken.get("attribute")})
    if (kind := taken.get("kind")) == "site":
        session.counts, session.debiases = session.counts[..., None], True
    elif kind:
        attribute = CLUSTERS if kind == "clusters" else taken["attribute"]
        count_stand_ins(session, TakeAsBias(first, centres, attribute))


def _centres(session: Session, untrained: Tensors, size: int) -> Tensor:
    """By k-means. A table has none, since its columns say the same more plainly."""
    if (schema := session.federation.schema).encoding["kind"] == "table":
        return torch.zeros(0, size, dtype=torch.float64)
    # With about one for each class they are the classes, and hide what else the rows share.
    count = min(_MOST, max(_FEWEST, 3 * schema.task.outputs))

    def advance(now: Checkpoint, what: str) -> dict[str, float]:
        centres = now.state["centres"]
        sums, _ = session.federation.total(Cluster(untrained, centres), session.members, what)
        rows = sums.rows[:, None]
        means = torch.where(rows > 0, sums.values["totals"] / rows, centres)
        # No row may serve as a centre, so each spare one starts as a hair's split of a large one.
        kept = means[sums.rows.argsort(descending=True)[: max(1, int(rows.count_nonzero()))]]
        with seeds.seeded(session.config.seed, "server", "clusters", now.round):
            hairs = 1e-4 * torch.randn(count - len(kept), size, dtype=torch.float64)
        spare = kept[torch.arange(len(hairs)) % len(kept)] + hairs
        now.state = {"centres": torch.cat([kept, spare])}
        return {}

    start = Checkpoint(0, {"centres": torch.zeros(1, size, dtype=torch.float64)})
    return session.run_rounds("clusters", _STEPS, start, advance).state["centres"]


def _ranked(evidence: Evidence, schema: Schema, data: DataSettings) -> Json:
    task, tables = schema.task, evidence.tables
    findings = {name: suspects.of_attribute(table, task) for name, table in tables.items()}
    findings[_SITE] = suspects.of_site(evidence.site, task)
    values = schema.candidates | {CLUSTERS: [f"cluster {at + 1}" for at in range(_MOST)]}

    def entry(name: str, finding: suspects.Finding) -> Json:
        kind = {_SITE: "site", CLUSTERS: "clusters"}.get(name, "column")
        column = {"column": name, "site": data.client != BY_KEY and data.client}.get(kind)
        return {
            "attribute": column or kind,
            "kind": kind,
            "strength": finding.strength,
            "p": finding.p * len(findings),
            "is_telling": name == _SITE and suspects.is_telling(finding),
            "settings": shlex.quote(f"data.bias={column}") if column else "bise.enabled=true",
            "worst": suspects.served_worst(tables[name], task.code_names, values[name])
            if name in tables
            else [],
        }

    listed = [own for found in findings.items() if (own := entry(*found))["p"] < suspects.LEVEL]
    # A site is never the label's cause, while clusters often are the classes themselves.
    listed.sort(
        key=lambda own: (own["is_telling"], own["kind"] != "clusters", own["strength"]),
        reverse=True,
    )
    return {"tested": len(findings), "suspects": listed}


def _taken(session: Session, listed: list[Json], model: SplitModel, has_clusters: bool) -> Json:
    """Unasked, only a telling site is taken as the bias. If BISE is asked for, something is."""
    config, kind = session.config, "clusters" if has_clusters else "site"
    if config.finds_bias:
        return listed[0] if listed else {"attribute": kind, "kind": kind}
    is_due = config.may_take_site and listed and listed[0]["is_telling"]
    return listed[0] if is_due and _is_prunable(session, model) else {}


def _is_prunable(session: Session, model: SplitModel) -> bool:
    try:
        find_structure(model, example_inputs(session.federation.schema), "head")
    except BiseError:
        return False
    return True
