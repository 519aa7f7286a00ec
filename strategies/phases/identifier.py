"""Settle the groups that BISE will balance. It comes first, so that a lack of them shows early."""

import copy

from bise_pruning.errors import BiseError
from bise_pruning.samples.weights import GroupWeights
from fl_debias.base.errors import UserError
from fl_debias.base.tensors import snapshot
from fl_debias.folders.checkpoints import Checkpoint
from fl_debias.models.split import SplitModel
from fl_debias.protocol.identifier import CountStandIns, InferBias, TrainIdentifier
from fl_debias.protocol.startup import CountGroups
from strategies.operator import operator_federation
from strategies.session import Session


def settle_groups(session: Session) -> None:
    config, schema = session.config, session.federation.schema
    inferring = InferBias(snapshot(_train_identifier(session))) if config.infers_bias else None
    if inferring:
        count_stand_ins(session, inferring)
    if config.bise.where == "central":
        session.operator = own = copy.copy(session)
        own.federation = operator_federation(session.folder, schema)
        own.members = own.debiasers = list(own.federation.sizes)
        own.late = []
        if inferring:
            count_stand_ins(own, inferring)
        else:
            counting = CountGroups(answers=schema.task.outputs)
            own.counts = own.federation.estimate(counting, own.members, "Counting").sums["rows"]
    if schema.by_site:
        for own in filter(None, (session, session.operator)):
            own.counts = own.counts[..., None]
        return
    try:
        if session.operator or not config.privacy.is_private:  # noise may hide the shortcut
            GroupWeights.from_counts((session.operator or session).counts, target=schema.task)
    except BiseError as error:
        raise UserError(f"{error} To train without BISE, set bise.enabled=false.") from error


def count_stand_ins(session: Session, request: CountStandIns) -> None:
    sums, session.debiasers = session.federation.total(request, session.members, "Counting")
    session.counts = sums.train
    if session.late:  # they need the labels to calibrate, but are not counted
        session.federation.total(request, session.late, "Counting", 0)


def _train_identifier(session: Session) -> SplitModel:
    """One round of FedAvg, after which the model knows little but the shortcut."""
    model, federation, members = session.initial_model(), session.federation, session.members

    def advance(now: Checkpoint, what: str) -> dict[str, float]:
        request = TrainIdentifier(now.round, now.state, federation.rows(members).train)
        sums, _ = federation.total(request, members, what)
        now.state = sums.mean(now.state)
        return {"loss": sums.mean_loss}

    start = Checkpoint(0, snapshot(model))
    model.load_state_dict(session.run_rounds("identifier", 1, start, advance).state)
    return model
