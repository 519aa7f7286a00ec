"""Fine-tuning, and the baselines that retrain: local steps, averaged by each client's weight."""

import copy

import torch

from bise_pruning.finetune.worst_group import moved, moves_after
from fl_debias.base.tensors import Tensors, snapshot
from fl_debias.debiasing.retraining import is_trained, recipe_of
from fl_debias.debiasing.stages import Stage
from fl_debias.folders.checkpoints import Checkpoint
from fl_debias.protocol.finetune import CountHits, Finetune
from strategies.session import Made, Session

# What a checkpoint holds beside the model.
_EMPHASIS, _VELOCITY = "emphasis", "velocity/"


def finetune(session: Session, stage: Stage, start: Made) -> Made:
    model = copy.deepcopy(start.model)
    model.load_state_dict(_trained(session, stage, start))
    return Made(model, start.plan)


def _trained(session: Session, stage: Stage, start: Made) -> Tensors:
    recipe, counts = recipe_of(stage, session.config.bise), session.counts
    total, rounds, first = session.federation.total, recipe.federated_rounds, snapshot(start.model)
    # Not buffers: momentum could carry a BatchNorm variance below zero.
    learnt = dict(start.model.named_parameters(remove_duplicate=False))

    def model_in(now: Checkpoint) -> Tensors:
        return {name: now.state[name] for name in first}

    def advance(now: Checkpoint, what: str) -> dict[str, float]:
        trained = {name: now.state[name] for name in first if is_trained(stage, name)}
        fixed = {name: now.state[name] for name in first if name not in trained}
        emphasis = now.state.get(_EMPHASIS, torch.ones(counts.shape))
        request = Finetune(stage.name, now.round, start.plan, trained, fixed, counts, emphasis)
        sums, _ = total(request, session.debiasers, what)
        now.state |= sums.mean(trained)
        if recipe.server_momentum:
            before = {name: value for name, value in trained.items() if name in learnt}
            _add_momentum(now.state, before, recipe.server_momentum)
        if session.config.goal == "worst-group" and moves_after(now.round, rounds):
            counting = CountHits(stage.name, now.round, start.plan, model_in(now), counts)
            hits = total(counting, session.debiasers, what).sums.table
            now.state[_EMPHASIS] = moved(emphasis, hits, counts, recipe.group_lr)
        return {"loss": sums.mean_loss}

    return model_in(session.run_rounds(stage.name, rounds, Checkpoint(0, dict(first)), advance))


def _add_momentum(state: Tensors, before: Tensors, momentum: float) -> None:
    """A client's own momentum starts afresh each round, so only the server's can span rounds."""
    for name, old in before.items():
        state[name] = state[name] + momentum * state.get(_VELOCITY + name, 0)
        state[_VELOCITY + name] = state[name] - old
