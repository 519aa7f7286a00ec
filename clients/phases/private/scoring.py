"""Right and wrong answers of a finished model, and the histogram that thresholds are fitted to."""

import logging
import math

import numpy as np
import torch
from torch import Tensor

from bise_pruning.graph.structure import Plan
from bise_pruning.graph.surgery import cut
from bise_pruning.samples.indexed import Samples
from clients.node.client import Client
from clients.phases import scoring
from clients.phases.private.training import right_and_wrong
from fl_debias.base.errors import RunError
from fl_debias.base.tensors import Tensors
from fl_debias.debiasing.stages import STAGES
from fl_debias.models.split import SplitModel
from fl_debias.models.thresholded import logits_from, restored
from fl_debias.protocol.private.releases import NoisyHits, NoisyScores
from fl_debias.protocol.scoring import Score
from fl_debias.scores.binary import count_scores, log_odds
from fl_debias.scores.counts import count_hits


def hits(client: Client, request: NoisyHits) -> Tensors:
    """Of the shared model only. A client's own depends on all its training rows, without noise."""
    model, shape = _model(client, request.plan, request.model), client.run.schema.group_shape
    splits = {"validation": client.data.validation, "test": client.data.test}
    sums = {
        name: right_and_wrong(count_hits(_logits(model, own).argmax(1), own, shape))
        for name, own in splits.items()
    }
    if not STAGES[request.stage].is_baseline:
        _keep(client, request)
    return sums


def scores(client: Client, request: NoisyScores) -> Tensors:
    train, shape = client.data.train, client.run.schema.group_shape[1:]
    own = log_odds(_logits(_model(client, request.plan, request.model), train))
    values = torch.from_numpy(np.ravel_multi_index(train.biases.numpy().T, shape))[:, None]
    return {"rows": count_scores(own, train.labels, values, math.prod(shape), request.edges)}


def _keep(client: Client, request: NoisyHits) -> None:
    """Fit PRBM, and keep the models and exact figures. None of that leaves, nor may an error."""
    asked = Score(request.stage, request.plan, request.model, request.counts, {}, request.late, {})
    try:
        scoring.score(client, asked)
    except RunError:  # of the disk
        raise
    except Exception:
        logging.getLogger("flwr.fl_debias").exception("This client's own model could not be made")


def _model(client: Client, plan: Plan, weights: Tensors) -> SplitModel:
    return restored(cut(client.run.skeleton, plan).placed(client.run.device), weights)


@torch.no_grad()
def _logits(model: SplitModel, samples: Samples) -> Tensor:
    return logits_from(model, model.features(samples), samples.biases).cpu()
