"""Have every client score a finished model, store the result, and choose among the stages."""

import hashlib
from dataclasses import asdict

import safetensors.torch
import torch
from torch import Tensor

from bise_pruning.graph.cost import count_macs, count_parameters
from fl_debias.base import storage
from fl_debias.base.storage import Json
from fl_debias.base.tensors import snapshot
from fl_debias.debiasing.stages import GLOBAL, Stage
from fl_debias.models.build import example_inputs
from fl_debias.models.saved import SavedModel
from fl_debias.models.split import SplitModel
from fl_debias.protocol.scoring import Choose, CountTestScores, Figures, OwnFigures, Score
from fl_debias.scores.binary import auc, resolve
from fl_debias.scores.choice import choose
from strategies.phases.private.choice import allowing_for_noise
from strategies.session import Made, Session

_PARTS = {"": False, "held_out_": True}  # of a result: the keys' prefix, and whose rows they count


def score(session: Session, stage: Stage, made: Made) -> None:
    """Clients that missed a stored stage are asked again, and their counts are added to it."""
    folder, federation, schema = session.folder, session.federation, session.federation.schema
    result, unscored = folder.result(stage.name) or {}, folder.unscored(stage.name)
    if "repeats" not in result.get("counts", {}):  # the first release kept too little to add to
        result, unscored = {}, list(federation.sizes)
    if result and (stage.is_baseline or not unscored):
        return
    weights, what = snapshot(made.model.eval()), f"Scoring '{stage.name}'"
    if not stage.is_baseline:
        SavedModel(session.config.model, schema, weights, made.plan).save(
            folder.models / stage.name
        )

    earlier = {name: folder.unscored(name) for name in session.made}
    request = Score(
        stage.name, made.plan, weights, session.counts, session.versions, session.late, earlier
    )
    has_shared, quorum = session.config.algorithm.kind.has_global_model, 0 if result else None
    clients: Json = result.get("clients", {})
    heard: list[str] = []
    for part, is_held_out in _PARTS.items():
        own = [name for name in federation.sizes if (name in session.held_out) == is_held_out]
        if asked := [name for name in unscored if name in own]:
            sums, senders = federation.total(request, asked, what, quorum)
            tables = sums.tables(has_shared)
            for name, table in result.get(f"{part}counts", {}).items():
                tables[name] = tables[name] + torch.tensor(table)
            result[f"{part}counts"] = {name: table.tolist() for name, table in tables.items()}
            clients |= {name: {} for name in senders}
            heard += senders
            if (
                schema.task.reads == "names"
                and len(schema.labels) == 2
                and sums.test.any()
                and not stage.is_baseline
            ):
                scored = [name for name in own if name in clients]
                ranking = _ranking(session, request, scored, quorum)
                # Clients that are away now may have been in the earlier one.
                if ranking["rows"] > result.get(f"{part}ranking", {}).get("rows", 0):
                    result[f"{part}ranking"] = ranking

    def note(client: str, own: Figures) -> None:
        given = {key: figures for key, figures in asdict(own).items() if figures}
        clients[client] = {key: given[key] for key in given if has_shared or key != "test"}

    federation.gather(OwnFigures(stage.name), heard, what, note, 0)
    network = SplitModel(made.model.extractor, made.model.head)  # without decision offsets
    result |= {
        "clients": {name: clients[name] for name in federation.sizes if name in clients},
        "late": session.late,
        "held_out": session.held_out,
        "biases": list(schema.biases),
        "parameters": count_parameters(network),
        "macs": count_macs(network.eval(), example_inputs(schema)),
    }
    folder.write_result(stage.name, result)


def _ranking(session: Session, scored: Score, clients: list[str], quorum: float | None) -> Json:
    """The fine histograms come close to single scores, so only what follows from them is kept."""
    digest, found = hashlib.sha256(safetensors.torch.save(scored.model)).hexdigest()[:16], {}

    def count(edges: Tensor) -> Tensor:
        request, what = CountTestScores(scored.stage, digest, edges), f"Scoring '{scored.stage}'"
        sums, _ = session.federation.total(request, clients, what, quorum)
        found["chances"] = sums.chances.tolist()
        return sums.scores

    _, counts = resolve(count)
    return found | {"auc": list(map(auc, counts)), "rows": int(counts[0].sum())}


def best_so_far(session: Session) -> Json:
    config, folder = session.config, session.folder
    training = torch.tensor(storage.read_json(folder.roster_file)["counts"])
    counts = {name: (folder.result(name) or {})["counts"] for name in session.made}
    validation = {name: torch.tensor(own.get("validation", [0, 0])) for name, own in counts.items()}
    has_bias_labels = config.thresholds or not config.infers_bias
    choice = choose(validation, training if has_bias_labels else None, config.goal)
    first = folder.result(GLOBAL.name) or {}
    return allowing_for_noise(choice, first) if config.privacy.is_private else choice


def settle_choice(session: Session) -> None:
    """Record the stage to use, and tell each real site that holds it and does not know yet."""
    folder, choice = session.folder, best_so_far(session)
    stage, before, untold = choice["stage"], folder.result("choice") or {}, list[str]()
    if session.config.is_deployed and len(session.made) > 1:
        untold = before["untold"] if before.get("stage") == stage else [*session.federation.sizes]
        lacking = folder.unscored(stage)
        if asked := [name for name in untold if name not in lacking]:
            session.federation.gather(
                Choose(stage), asked, "Choosing the stage", lambda name, _: untold.remove(name), 0
            )
    folder.write_result("choice", choice | {"untold": untold})
