"""Fine-tuning, and the baselines that retrain: DP-SGD on records that are drawn by their weight."""

import copy
import math

import torch

from bise_pruning.finetune.sampling import Sampling
from bise_pruning.finetune.worst_group import moved
from bise_pruning.samples.weights import GroupWeights
from fl_debias.debiasing.retraining import recipe_of
from fl_debias.debiasing.stages import Stage
from strategies.phases.private.descent import Descent
from strategies.phases.private.draws import Draw
from strategies.session import Made, Session


def finetune(session: Session, stage: Stage, start: Made) -> Made:
    config, counts = session.config, session.counts
    made, recipe = Made(copy.deepcopy(start.model), start.plan), recipe_of(stage, config.bise)
    task = session.federation.schema.task
    sampling = Sampling.of(
        counts, GroupWeights.of_any(counts, config.bise.weighting, task), recipe, task
    )
    descent, follows_errors = Descent(session, stage, made), config.goal == "worst-group"
    state = descent.now.state
    state.setdefault("emphasis", torch.ones(counts.shape))

    def step(round_: int, is_first: bool) -> None:
        if is_first and "hits" in state:
            right, wrong = state.pop("hits").clamp(min=0)
            hits = torch.stack([right, right + wrong]).float()
            rate = recipe.group_lr * 6 / (round_ + 2)  # it falls, so that the noise averages out
            state["emphasis"] = moved(state["emphasis"], hits, counts, rate)
        draw = Draw.of(session, stage, sampling.emphasised(state["emphasis"]).weights.table)
        lr = recipe.lr * (1 + math.cos(math.pi * (descent.now.round - 1) / recipe.steps)) / 2
        sums = descent.take(lr, draw, sampling.offsets, torch.empty(0), follows_errors)
        if follows_errors:
            state["hits"] = state.get("hits", 0) + sums["hits"]

    learnt = descent.learnt.values()
    is_sgd = recipe.optimizer == "sgd"
    optimizer = torch.optim.SGD(learnt, momentum=0.9) if is_sgd else torch.optim.Adam(learnt)
    descent.run(stage.name, recipe.federated_rounds, optimizer, step)
    return made
