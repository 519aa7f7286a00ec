"""Have every client score a finished model, and store the model and its result."""

import torch

from bise_pruning.cost import count_macs, count_parameters
from fl_debias.base.storage import Json
from fl_debias.base.tensors import snapshot
from fl_debias.debiasing.stages import Stage
from fl_debias.models.build import example_inputs
from fl_debias.models.saved import SavedModel
from fl_debias.protocol.scoring import Figures, OwnFigures, Score
from strategies.session import Made, Session


def score(session: Session, stage: Stage, made: Made) -> None:
    """Clients that missed a stored stage are asked again, and their counts are added to it."""
    folder, federation, schema = session.folder, session.federation, session.federation.schema
    earlier, unscored = folder.result(stage.name), folder.unscored(stage.name)
    if earlier and (stage.is_baseline or not unscored):
        return
    weights, what = snapshot(made.model.eval()), f"Scoring '{stage.name}'"
    if not stage.is_baseline:
        SavedModel(session.config.model, schema, weights, made.plan).save(
            folder.models / stage.name
        )

    request = Score(stage.name, made.plan, weights, session.counts, session.versions, session.late)
    has_shared, result = session.config.algorithm.kind.has_global_model, earlier or {}
    clients: Json = result.get("clients", {})
    heard: list[str] = []
    for key, is_held_out in (("counts", False), ("held_out_counts", True)):
        if asked := [name for name in unscored if (name in session.held_out) == is_held_out]:
            sums, senders = federation.total(request, asked, what, 0 if earlier else None)
            tables = sums.tables(has_shared)
            for name, table in result.get(key, {}).items():
                tables[name] = tables[name] + torch.tensor(table)
            result[key] = {name: table.tolist() for name, table in tables.items()}
            heard += senders
    clients |= {name: {} for name in heard}

    def note(client: str, own: Figures) -> None:
        clients[client] = {"personal": own.personal} | ({"test": own.test} if has_shared else {})

    federation.gather(OwnFigures(stage.name), heard, what, note, 0)
    result |= {
        "clients": {name: clients[name] for name in federation.sizes if name in clients},
        "late": session.late,
        "held_out": session.held_out,
        "biases": list(schema.biases),
        "parameters": count_parameters(made.model),
        "macs": count_macs(made.model, example_inputs(schema)),
    }
    folder.write_result(stage.name, result)
