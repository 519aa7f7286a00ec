"""Have every client score a finished model, and store the model and its result."""

import torch

from bise_pruning.cost import count_macs, count_parameters
from bise_pruning.structure import Plan
from fl_debias.base.tensors import snapshot
from fl_debias.debiasing.stages import stored_stages
from fl_debias.models.build import example_inputs
from fl_debias.models.saved import SavedModel
from fl_debias.models.split import SplitModel
from fl_debias.protocol.wire import Packet
from fl_debias.scores.counts import add_up
from strategies.checks import require_scores
from strategies.groups import Groups
from strategies.session import Session


class Evaluator:
    def __init__(self, session: Session, versions: dict[str, int]) -> None:
        self.session, self.versions = session, versions
        self.groups: Groups | None = None  # lets clients balance the bias when they calibrate

    def is_done(self, name: str) -> bool:
        folder = self.session.folder
        return (
            not folder.unscored(name)
            if name in stored_stages()
            else folder.result(name) is not None
        )

    def evaluate(self, name: str, model: SplitModel, plan: Plan) -> None:
        """`name` is a stage, or a baseline, which is neither stored nor personalised.

        Clients that missed a stage are asked again, and their counts are added to its result.
        """
        if self.is_done(name):
            return
        session, weights, is_stage = self.session, snapshot(model.eval()), name in stored_stages()
        if is_stage:
            SavedModel(session.config.model, session.schema, weights, plan).save(
                session.folder.models / name
            )

        groups, unscored = self.groups, set(session.folder.unscored(name))
        balanced = {"model": weights} | ({"groups": groups.section} if groups else {})
        fields = {"stage": name, "plan": plan, "personalize": is_stage}
        requests = {
            client: Packet(
                fields | {"version": self.versions.get(client), "late": client in session.late},
                balanced if groups and client in groups.shares else {"model": weights},
            )
            for client in session.everyone
            if client in unscored
        }

        def check(client: str, reply: Packet) -> None:
            require_scores(reply, session.schema.group_shape, session.sizes[client])

        earlier = session.folder.result(name) or {"counts": {}, "clients": {}}
        totals = {key: torch.tensor(table) for key, table in earlier["counts"].items()}
        clients = earlier["clients"]
        quorum = 0 if clients else None
        for client, reply in session.federation.ask(
            "evaluate.stage", requests, f"Scoring '{name}'", check, quorum
        ):
            counts = reply.sections["counts"]
            totals = add_up([totals, counts])
            clients[client] = {
                key: counts[key].reshape(2, -1).sum(1).tolist()
                for key in ("personal", "test")
                if key in counts
            }
        result = {
            "counts": {key: table.tolist() for key, table in totals.items()},
            "clients": {client: clients[client] for client in session.sizes if client in clients},
            "late": session.late,
            "biases": list(session.schema.biases),
            "parameters": count_parameters(model),
            "macs": count_macs(model, example_inputs(session.schema)),
        }
        session.folder.write_result(name, result)
