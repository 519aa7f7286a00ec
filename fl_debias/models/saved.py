"""A model on disk: NAME.safetensors, and NAME.json with all that is needed to rebuild it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from bise_pruning.graph.structure import Plan
from bise_pruning.graph.surgery import cut
from fl_debias.base import storage
from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Schema
from fl_debias.models.build import ModelSettings, build_model
from fl_debias.models.split import SplitModel
from fl_debias.models.thresholded import restored


@dataclass(frozen=True)
class SavedModel:
    settings: ModelSettings
    schema: Schema
    weights: Tensors
    plan: Plan = field(default_factory=dict)  # what pruning cut from the architecture

    def save(self, stem: Path) -> None:
        storage.write_tensors(stem.with_suffix(".safetensors"), self.weights)
        recipe = {
            "model": self.settings.model_dump(),
            "schema": asdict(self.schema),
            "plan": self.plan,
        }
        storage.write_json(stem.with_suffix(".json"), recipe)

    @classmethod
    def read(cls, stem: Path) -> "SavedModel":
        recipe = storage.read_json(stem.with_suffix(".json"))
        weights, _ = storage.read_tensors(stem.with_suffix(".safetensors"))
        return cls(
            ModelSettings(**recipe["model"]), Schema(**recipe["schema"]), weights, recipe["plan"]
        )

    def build(self) -> SplitModel:
        model = cut(build_model(self.settings, self.schema, 0, with_weights=False), self.plan)
        return restored(model, self.weights)
