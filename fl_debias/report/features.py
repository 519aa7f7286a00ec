"""MDL and t-SNE of the extractor's features, on data that the operator simulates."""

import numpy as np
import torch

from fl_debias.base import seeds
from fl_debias.base.storage import Json
from fl_debias.config.model import Config
from fl_debias.data.dataset import Array, Schema
from fl_debias.data.sources import pooled
from fl_debias.models.split import SplitModel
from fl_debias.preflight import shards_of
from fl_debias.scores.mdl import description_length

MDL_SAMPLES = 4000
TSNE_SAMPLES = 600


def analyse_features(config: Config, schema: Schema, model: SplitModel) -> Json:
    shards = shards_of(config)
    test = pooled(list(shards.values())).encode(schema).test
    owners = np.repeat(np.arange(len(shards)), [len(shard.test) for shard in shards.values()])
    rows = seeds.generator(config.seed, "analysis").permutation(len(test))[:MDL_SAMPLES]
    if len(rows) < 10:
        return {}
    samples = test.subset(torch.from_numpy(rows))
    features = model.features(samples)
    return {
        "mdl_bits": description_length(features, samples.labels, len(schema.labels)),
        "mdl_samples": len(samples),
        "points": _embed(features[:TSNE_SAMPLES].numpy()).round(2).tolist(),
        "labels": samples.labels[:TSNE_SAMPLES].tolist(),
        "clients": owners[rows[:TSNE_SAMPLES]].tolist(),
    }


def _embed(features: Array) -> Array:
    from sklearn.manifold import TSNE

    if features.shape[1] < 2 or np.ptp(features, axis=0).max() == 0:
        return np.zeros((len(features), 2))
    embedding = TSNE(perplexity=min(30, len(features) / 3), max_iter=500, random_state=0)
    return np.asarray(embedding.fit_transform(features), float)
