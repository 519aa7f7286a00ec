"""A client's part in fitting a model's calibration, its rule and any decision offsets."""

import torch
from torch import Tensor

from bise_pruning.samples.indexed import Samples
from clients.node.client import Client
from fl_debias.base.tensors import Tensors
from fl_debias.models.split import SplitModel
from fl_debias.models.thresholded import logits_from
from fl_debias.protocol.thresholds import CountTrainingScores
from fl_debias.scores.binary import count_scores, everyone


def count(client: Client, request: CountTrainingScores) -> Tensors:
    model, schema = client.model_of(request.model, request.plan), client.run.schema
    counts, task = request.parts(schema), schema.task
    for split, like in counts.items():
        if request.with_training or split != "train":
            samples: Samples = getattr(client.data, split)
            values = everyone(len(samples))
            for own, size in zip(samples.biases.T, schema.group_shape[1:], strict=False):
                values = values * size + own[:, None] if request.by_bias else values
            scores, truths = task.scores(outputs_of(model, samples)), task.truths(samples.labels)
            counts[split] = count_scores(scores, truths, values, len(like), request.edges)
    return (
        {k: own / len(task.questions) ** 0.5 for k, own in counts.items()}
        if request.noise
        else counts
    )


@torch.no_grad()
def outputs_of(model: SplitModel, samples: Samples, offset: Tensor | float = 0) -> Tensor:
    return logits_from(model, model.features(samples) + offset, samples.biases).cpu()
