"""A client's part in fitting a decision offset for each bias value."""

import math

import numpy as np
import torch

from bise_pruning.graph.surgery import cut
from clients.node.client import Client
from fl_debias.protocol.thresholds import CountTrainingScores, ScoreCounts
from fl_debias.scores.binary import count_scores, log_odds


@torch.no_grad()
def count(client: Client, request: CountTrainingScores) -> ScoreCounts:
    model = cut(client.run.skeleton, request.plan).placed(client.run.device)
    model.load_state_dict(request.model)
    shape, splits = client.run.schema.group_shape[1:], (client.data.train, client.data.validation)
    scores = log_odds(torch.cat([model.head(model.features(own)) for own in splits])).cpu()
    labels = torch.cat([own.labels for own in splits])
    biases = torch.cat([own.biases for own in splits]).numpy()
    values = torch.from_numpy(np.ravel_multi_index(biases.T, shape))[:, None]
    return ScoreCounts(count_scores(scores, labels, values, math.prod(shape), request.edges))
