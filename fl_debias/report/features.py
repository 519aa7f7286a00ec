"""MDL and t-SNE of the extractor's features, on data that the operator simulates."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fl_debias.base import seeds
from fl_debias.base.storage import Json
from fl_debias.config.model import Config
from fl_debias.data.dataset import Schema
from fl_debias.data.sources import pooled
from fl_debias.models.split import SplitModel
from fl_debias.preflight import shards_of
from fl_debias.report.embedding import embedding
from fl_debias.scores.mdl import description_length

MDL_SAMPLES = 4000
TSNE_SAMPLES = 600


@contextmanager
def feature_analysis(
    config: Config, schema: Schema, model: SplitModel
) -> Iterator[Callable[[], Json]]:
    """Start the analysis, and give a function that finishes it."""
    shards = shards_of(config)
    test = pooled(list(shards.values())).encode(schema).test
    owners = np.repeat(np.arange(len(shards)), [len(shard.test) for shard in shards.values()])
    rows = seeds.generator(config.seed, "analysis").permutation(len(test))[:MDL_SAMPLES]
    if len(rows) < 10 or schema.task.reads != "names":
        yield lambda: {}
        return
    samples = test.subset(torch.from_numpy(rows))
    features = model.features(samples)
    with embedding(features[:TSNE_SAMPLES].numpy()) as points:
        yield lambda: {
            "mdl_bits": description_length(features, samples.labels, len(schema.labels)),
            "mdl_samples": len(samples),
            "points": points(),
            "labels": samples.labels[:TSNE_SAMPLES].tolist(),
            "clients": owners[rows[:TSNE_SAMPLES]].tolist(),
        }
