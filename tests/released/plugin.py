"""An algorithm written against the first release. It uses every hook that release had."""

import torch
from torch import nn

from fl_debias.algorithms.base import (
    Algorithm,
    Phase,
    Plugin,
    ServerPlugin,
    Settings,
    Step,
    Update,
    frozen,
)


class MedianSettings(Settings):
    pull: float = 0.1


class Anchor(Plugin):
    def __init__(self, features, pull):
        super().__init__()
        self.pull, self.shift = pull, nn.Parameter(torch.zeros(features))
        self.register_buffer("rounds", torch.zeros((), dtype=torch.long))

    def begin(self, model, broadcast, seed):
        self.median, self.start = broadcast["median"], frozen(model.extractor)

    def offset(self):
        return self.shift

    def penalty(self, step: Step):
        drift = (step.features - self.start(step.inputs)).square().mean()
        return self.pull * (drift + (step.model.head.bias - self.median).square().sum())

    def finish(self, model, samples):
        self.rounds += 1
        return {"labels": samples.labels.bincount(minlength=model.head.out_features)}


class Median(ServerPlugin):
    """A median is not a sum, so it needs each client's update."""

    def __init__(self, classes):
        self.classes, self.updates = classes, []

    def initial_state(self):
        return {"median": torch.zeros(self.classes)}

    def report_shapes(self):
        return {"labels": (self.classes,)}

    def collect(self, update: Update):
        assert update.report["labels"].dtype == torch.long
        assert update.report["labels"].sum() == update.samples
        self.updates.append(update)

    def finish(self, state):
        updates, self.updates = self.updates, []
        return {
            "median": torch.stack([u.weights["head.bias"] for u in updates]).median(0).values,
            "sizes": torch.tensor([u.samples for u in updates]),
        }


class FedMedian(Algorithm):
    settings_type = MedianSettings
    has_global_model = True
    takes_dbe = True

    def shares(self, name):
        return True

    def plugins(self, model):
        return {"median": Anchor(model.head.in_features, self.settings.pull)}

    def server_plugins(self, model):
        return {"median": Median(model.head.out_features)}

    def phases(self, model, plugins):
        return [
            Phase("head", model, model.head.parameters(), epochs=1),
            Phase("train", model, model.parameters(), list(plugins.values())),
        ]

    def personal_model(self, model, plugins):
        return model
