"""Fit the decision offsets to one noised histogram of the scores."""

import torch
from torch.nn import functional

from fl_debias.base.storage import Json
from fl_debias.base.tensors import snapshot
from fl_debias.debiasing.stages import THRESHOLDED, Stage
from fl_debias.protocol.private.releases import NoisyScores
from fl_debias.scores.offsets import fit_offsets
from strategies.phases import thresholds
from strategies.phases.private.budget import noise_for
from strategies.phases.private.estimates import estimate, not_negative
from strategies.phases.scoring import best_so_far
from strategies.session import Made, Session

_BINS, _PARTS = 24, 8  # few bins hold little noise. The line may fall on any part of one.


def fit(session: Session, stage: Stage, start: Made) -> Made:
    if session.folder.result("thresholds") is None:
        session.folder.write_result("thresholds", _on_the_clients(session))
    return thresholds.fit(session, stage, start)


def _on_the_clients(session: Session) -> Json:
    made = session.made[name := best_so_far(session)["stage"]]
    fine = torch.linspace(-3.3, 3.3, _BINS * _PARTS + 1).sinh()
    request = NoisyScores(
        plan=made.plan,
        model=snapshot(made.model),
        edges=fine[::_PARTS].clone(),
        noise=noise_for(session.config, THRESHOLDED.name),
    )
    noised = estimate(session, request, "Fitting thresholds").sums["rows"]
    counts = torch.stack(list(map(not_negative, noised.flatten(0, 1)))).view_as(noised)
    spread = functional.pad(counts[..., 1:-1].repeat_interleave(_PARTS, 2) / _PARTS, (1, 1))
    spread[..., [0, -1]] = counts[..., [0, -1]]
    offsets = fit_offsets(fine, spread, session.config.goal)
    shape = session.federation.schema.group_shape[1:]
    return {"start": name, "offsets": offsets.view(shape).tolist()}
