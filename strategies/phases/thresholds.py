"""Fit a decision offset for each bias value, from summed histograms of a model's scores."""

import torch
from torch import Tensor

from fl_debias.base.storage import Json
from fl_debias.base.tensors import snapshot
from fl_debias.debiasing.stages import Stage
from fl_debias.models.thresholded import ThresholdedModel
from fl_debias.protocol.thresholds import CountTrainingScores
from fl_debias.scores.binary import resolve
from fl_debias.scores.offsets import fit_offsets
from strategies.phases.scoring import best_so_far
from strategies.session import Made, Session


def fit(session: Session, stage: Stage, _: Made) -> Made:
    if (found := session.folder.result("thresholds")) is None:
        session.show_progress(stage.name, 0, 1)
        session.folder.write_result("thresholds", found := _on_the_clients(session))
        session.show_progress(stage.name, 1, 1)
    start = session.made[found["start"]]
    return Made(ThresholdedModel(start.model, torch.tensor(found["offsets"])), start.plan)


def _on_the_clients(session: Session) -> Json:
    name, federation = best_so_far(session)["stage"], session.federation
    plan, weights = session.made[name].plan, snapshot(session.made[name].model)

    def count(edges: Tensor) -> Tensor:
        request = CountTrainingScores(plan, weights, edges)
        return federation.total(request, session.members, "Fitting thresholds").sums.scores

    offsets = fit_offsets(*resolve(count), session.config.goal)
    return {"start": name, "offsets": offsets.view(federation.schema.group_shape[1:]).tolist()}
