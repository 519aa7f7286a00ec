"""Settle the groups that BISE will balance. It comes first, so that a lack of them shows early."""

from bise_pruning.errors import BiseError
from bise_pruning.samples.weights import GroupWeights
from fl_debias.base.errors import UserError
from fl_debias.base.tensors import snapshot
from fl_debias.folders.checkpoints import Checkpoint
from fl_debias.models.split import SplitModel
from fl_debias.protocol.identifier import InferBias, TrainIdentifier
from strategies.operator import Operator
from strategies.session import Session


def settle_groups(session: Session) -> None:
    config, federation, identifier = session.config, session.federation, None
    if getattr(federation.schema, "by_site", False):
        session.counts = session.counts[..., None]
    elif config.infers_bias:
        identifier = _train_identifier(session)
        request = InferBias(snapshot(identifier))
        sums, session.debiasers = federation.total(request, session.members, "Counting")
        session.counts = sums.train
        if session.late:  # they need the labels to calibrate, but are not counted
            federation.total(request, session.late, "Counting", 0)
    try:
        if config.bise.where == "central":
            session.operator = Operator(session.folder, federation.schema, identifier)
        elif not getattr(federation.schema, "by_site", False):
            GroupWeights.from_counts(session.counts, target=federation.schema.task)
    except BiseError as error:
        raise UserError(f"{error} To train without BISE, set bise.enabled=false.") from error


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
