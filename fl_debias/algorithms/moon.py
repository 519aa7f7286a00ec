"""MOON (Li et al., 2021): features should be nearer the global model's than the last local's."""

import copy

from pydantic import Field
from torch import Tensor
from torch.nn import functional

from bise_pruning.samples.indexed import Samples
from fl_debias.algorithms.base import Algorithm, Plugin, Settings, Step, frozen
from fl_debias.base.tensors import Tensors
from fl_debias.models.split import SplitModel


class MoonSettings(Settings):
    mu: float = Field(default=1.0, ge=0)
    """Weight of the contrastive loss."""
    temperature: float = Field(default=1.0, gt=0)
    """Divides the two cosines."""


class Contrastive(Plugin):
    def __init__(self, model: SplitModel, settings: MoonSettings) -> None:
        super().__init__()
        self.settings = settings
        self.previous = copy.deepcopy(model.extractor).eval().requires_grad_(False)

    def begin(self, model: SplitModel, broadcast: Tensors, seed: int) -> None:
        self.global_features = frozen(model.extractor)

    def penalty(self, step: Step) -> Tensor:
        near = functional.cosine_similarity(step.features, self.global_features(step.inputs))
        far = functional.cosine_similarity(step.features, self.previous(step.inputs))
        # The cross-entropy of a two-way choice.
        return (
            self.settings.mu * functional.softplus((far - near) / self.settings.temperature).mean()
        )

    def finish(self, model: SplitModel, samples: Samples) -> Tensors:
        self.previous.load_state_dict(model.extractor.state_dict())
        return {}


class Moon(Algorithm):
    settings_type = MoonSettings

    def plugins(self, model: SplitModel) -> dict[str, Plugin]:
        return {"contrastive": Contrastive(model, self.settings)}
