"""Training the global model, with DBE's consensus mean measured at the start of each round."""

from dataclasses import replace

import torch
from torch import Tensor

from fl_debias.base.tensors import snapshot
from fl_debias.debiasing.stages import Stage
from fl_debias.models.split import SplitModel
from fl_debias.protocol.private.releases import NoisyFeatures
from fl_debias.protocol.releases import Noised
from strategies.phases.private.budget import noise_for, pulls_means
from strategies.phases.private.descent import Descent
from strategies.phases.private.draws import Draw
from strategies.session import Made, Session


def train(session: Session, stage: Stage, start: Made) -> Made:
    config, counts, descent = session.config, session.counts, Descent(session, stage, start)
    draw, state = Draw.of(session, stage, torch.ones(counts.shape)), descent.now.state
    offsets = torch.zeros(*counts.shape[1:], start.model.head.out_features)

    def step(round_: int, is_first: bool) -> None:
        if is_first and pulls_means(config):
            state["consensus"] = _consensus(session, round_, start.model, draw)
        lr = config.train.rate(round_, config.rounds)
        if config.train.schedule in ("cosine", "linear"):
            lr = config.train.rate(descent.now.round, descent.steps)
        descent.take(lr, draw, offsets, state.get("consensus", torch.empty(0)))

    optimizer = config.train.build_optimizer(list(descent.learnt.values()), [], config.train.lr)
    descent.run("train", config.rounds, optimizer, step)
    return start


def _consensus(session: Session, round_: int, model: SplitModel, draw: Draw) -> Tensor:
    draw = replace(draw, noise=noise_for(session.config, "features", draw.rate))
    request = NoisyFeatures(round=round_, model=snapshot(model), **draw.fields)
    sums, _ = session.federation.total(request, session.members, f"Round {round_} of 'train'")
    assert isinstance(sums, Noised)
    return request.mean(sums)
