"""A model on disk: NAME.safetensors, and NAME.json with all that is needed to rebuild it."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from bise_pruning.errors import BiseError
from bise_pruning.graph.structure import Plan
from bise_pruning.graph.surgery import cut
from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Schema
from fl_debias.models.build import ModelSettings, build_model
from fl_debias.models.split import SplitModel
from fl_debias.models.thresholded import restored

MAX_INPUT_VALUES = 1 << 26  # of one row


@dataclass(frozen=True)
class SavedModel:
    settings: ModelSettings
    schema: Schema
    weights: Tensors
    plan: Plan = field(default_factory=dict)  # what pruning cut from the architecture
    decision: Json = field(default_factory=dict)  # its calibration and its rule
    is_shared: bool = True  # false where it is of use only with a client's own part

    def recipe(self) -> Json:
        return {
            "model": self.settings.model_dump(),
            "schema": asdict(self.schema),
            "plan": self.plan,
            "decision": self.decision,
            "is_shared": self.is_shared,
        }

    def save(self, stem: Path) -> None:
        storage.write_tensors(stem.with_suffix(".safetensors"), self.weights)
        storage.write_json(stem.with_suffix(".json"), self.recipe())

    @classmethod
    def read(cls, stem: Path, module: Any = None) -> "SavedModel":
        """`module` is the one in memory that it was made from."""
        with checking(file := stem.with_suffix(".json")):
            weights, _ = storage.read_tensors(stem.with_suffix(".safetensors"))
            return cls.of(storage.read_json(file), weights, module)

    @classmethod
    def of(cls, recipe: Json, weights: Tensors, module: Any = None) -> "SavedModel":
        own = _Recipe.model_validate(recipe)
        json.dumps(recipe["schema"], allow_nan=False)
        if math.prod(_Encoding(**own.agreed.encoding).shape) > MAX_INPUT_VALUES:
            raise ValueError(f"an input has more than the limit of {MAX_INPUT_VALUES:,} values")
        if not own.agreed.task.outputs:
            raise ValueError("it has no labels")
        settings = own.model.holding(module)
        return cls(settings, own.agreed, weights, own.plan, own.decision, own.is_shared)

    def skeleton(self) -> SplitModel:
        return cut(build_model(self.settings, self.schema, 0, with_weights=False), self.plan)

    def build(self) -> SplitModel:
        return restored(self.skeleton(), self.weights)


class _Recipe(BaseModel):
    model: ModelSettings
    agreed: Schema = Field(alias="schema")
    plan: Plan
    decision: Json = {}
    is_shared: bool = True


class _Scale(BaseModel):
    mean: float | list[float] = 0
    deviation: PositiveFloat | list[PositiveFloat] = 1


class _Encoding(_Scale):
    kind: str
    shape: list[PositiveInt] = Field(min_length=1)
    numeric: dict[str, _Scale] = {}
    categorical: dict[str, list[str]] = {}
    vocabulary: list[str] = []
    parts: dict[str, "_Encoding"] = {}


@contextmanager
def checking(path: Path) -> Iterator[None]:
    """What goes wrong in the block is the fault of what is stored there."""
    try:
        yield
    except storage.UnreadableFile as error:
        raise UserError(str(error)) from error
    except ValidationError as error:
        place, cause = ".".join(map(str, error.errors()[0]["loc"])), error.errors()[0]["msg"]
        raise UserError(f"{path} is damaged, in {place}: {cause}.") from error
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, BiseError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"{path} is damaged: {type(error).__name__}: {cause}") from error
