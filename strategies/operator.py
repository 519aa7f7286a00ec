"""Central BISE works on data that the operator holds, and asks the clients nothing."""

import copy
from collections.abc import Callable

from bise_pruning.samples.identify import predicted_biases
from bise_pruning.samples.weights import GroupWeights, count_groups
from fl_debias.base import seeds
from fl_debias.base.devices import pick_device
from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Schema
from fl_debias.folders.checkpoints import Checkpoint, Checkpoints
from fl_debias.folders.run import RunFolder
from fl_debias.models.split import SplitModel
from fl_debias.preflight import operator_data


class Operator:
    def __init__(self, folder: RunFolder, schema: Schema, identifier: SplitModel | None) -> None:
        self.folder, self.config = folder, folder.config()
        self.device = pick_device(self.config.device)
        self.data, shape = operator_data(self.config, schema), schema.group_shape
        if identifier is not None:
            placed, splits = self.copy_of(identifier), (self.data.train, self.data.validation)
            self.data = self.data.with_biases(*(predicted_biases(placed, s) for s in splits))
            shape = (shape[0],) * 2
        self.counts = count_groups(self.data.train.codes, self.data.train.biases, shape)
        self.weights = GroupWeights.from_counts(
            self.counts, self.config.bise.weighting, schema.task
        )

    def copy_of(self, model: SplitModel) -> SplitModel:
        return copy.deepcopy(model).placed(self.device)

    def once(self, name: str, work: Callable[[], Tensors]) -> Tensors:
        """Central work has one checkpoint, at its end."""
        checkpoints = Checkpoints(self.folder.checkpoints / name)
        if (done := checkpoints.latest()) is None:
            with seeds.seeded(self.config.seed, "operator", name):
                done = Checkpoint(1, work())
            checkpoints.save(done)
        return done.state
