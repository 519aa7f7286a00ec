"""The two places where BISE can run: on the clients, or on the operator's own data."""

import copy
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from bise_pruning.finetune import finetune
from bise_pruning.gates import GatedModel
from bise_pruning.identify import predicted_biases
from bise_pruning.local import LocalSource
from bise_pruning.masks import Masks
from bise_pruning.search import search
from bise_pruning.structure import Plan, Structure
from bise_pruning.weights import GroupWeights, count_groups
from fl_debias.base import seeds
from fl_debias.base.tensors import Tensors, snapshot
from fl_debias.data.inputs.augment import augmented
from fl_debias.debiasing.settings import prepare_retraining
from fl_debias.folders.checkpoints import Checkpoint, Checkpoints
from fl_debias.models.split import SplitModel
from fl_debias.preflight import operator_data
from fl_debias.protocol.wire import Packet
from strategies.groups import Groups
from strategies.masks import MaskStrategy
from strategies.retraining import Identifier, Retraining
from strategies.session import Session


class Debiaser(Protocol):
    def search(self, model: SplitModel, structure: Structure) -> Tensor:
        """The mask."""

    def retrain(self, name: str, model: SplitModel, plan: Plan) -> Tensors:
        """The weights after fine-tuning, or after the baseline of that name."""


def count_clients_groups(session: Session) -> tuple[dict[str, Tensor], Tensors | None]:
    """Each client's counts by label and bias; and the identifier, if it gave the bias labels."""
    if not session.config.infers_bias:
        return session.counts, None
    identifier, classes = Identifier(session).run(), len(session.schema.labels)
    request = Packet(sections={"model": identifier})
    counts = session.ask_counts("query.infer_bias", request, (classes, classes))
    return counts, identifier


class FederatedDebiaser:
    def __init__(self, session: Session, groups: Groups) -> None:
        self.session, self.groups = session, groups

    def search(self, model: SplitModel, structure: Structure) -> Tensor:
        return MaskStrategy(self.session, model, structure, self.groups).search()

    def retrain(self, name: str, model: SplitModel, plan: Plan) -> Tensors:
        return Retraining(self.session, name, copy.deepcopy(model), plan, self.groups).run()


class CentralDebiaser:
    def __init__(self, session: Session, identifier: Tensors | None) -> None:
        self.session, self.settings = session, session.config.bise
        wants_gpu = session.config.device != "cpu" and torch.cuda.is_available()
        self.device = torch.device("cuda" if wants_gpu else "cpu")
        self.data, self.shape = (
            operator_data(session.config, session.schema),
            session.schema.group_shape,
        )
        if identifier is not None:
            model = session.initial_model().placed(self.device)
            model.load_state_dict(identifier)
            inferred = (predicted_biases(model, s) for s in (self.data.train, self.data.validation))
            self.data, self.shape = self.data.with_biases(*inferred), (self.shape[0],) * 2
        counts = count_groups(self.data.train.labels, self.data.train.biases, self.shape)
        self.weights = GroupWeights.from_counts(counts, self.settings.weighting)

    def search(self, model: SplitModel, structure: Structure) -> Tensor:
        def work() -> Tensors:
            gated = GatedModel(copy.deepcopy(model).placed(self.device), structure)
            masks = Masks(structure.units, gated.feature_size, self.shape[1:], self.settings)
            train = augmented(self.data.train, self.settings.augment)
            source = LocalSource(
                gated, masks.to(self.device), train, self.weights, self.data.validation
            )
            for round_, metrics in search(source):
                self.session.metrics.record("search", round_, metrics)
                self.session.show_progress("search", round_, self.settings.rounds)
            mask = structure.mask(masks.chosen)
            self.session.metrics.write()
            return {"mask": mask.cpu()}

        return self._once("search", work)["mask"]

    def retrain(self, name: str, model: SplitModel, plan: Plan) -> Tensors:
        def work() -> Tensors:
            recipe, train = self.settings.retraining(name), self.data.train
            trained = copy.deepcopy(model).placed(self.device)
            prepare_retraining(trained, name)
            self.session.show_progress(name, 0, 1)
            chances = self.weights.of(train.labels, train.biases)
            finetune(trained, augmented(train, recipe.augment), chances, recipe)
            self.session.show_progress(name, 1, 1)
            return snapshot(trained)

        return self._once(name, work)

    def _once(self, name: str, work: Callable[[], Tensors]) -> Tensors:
        checkpoints = Checkpoints(self.session.folder.checkpoints / name)
        if (done := checkpoints.latest()) is None:
            with seeds.seeded(self.session.config.seed, "operator", name):
                done = Checkpoint(1, work(), {})
            checkpoints.save(done)
        return done.state
