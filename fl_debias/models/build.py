"""Choose and build a model for a schema."""

from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from bise_pruning.graph.calling import failure
from fl_debias.base import seeds
from fl_debias.base.errors import UserError
from fl_debias.base.imports import import_attribute
from fl_debias.base.settings import Holder, one_of
from fl_debias.data.backbones.backbone import OPENED, Backbone
from fl_debias.data.backbones.files import IMAGENET
from fl_debias.data.dataset import Schema
from fl_debias.models import small
from fl_debias.models.linear import linear
from fl_debias.models.opened import on_backbone
from fl_debias.models.split import SplitModel, split
from fl_debias.models.text import transformer
from fl_debias.models.vision import ARCHITECTURES, vision_model
from fl_debias.models.wavelets import wavelet_net

IMAGE_MODELS = ("compact", "cnn", "bise-convnet", "wavelets", *ARCHITECTURES)
INITIALISABLE = ("compact", "cnn", "bise-convnet")
SCALABLE = ("compact", "mlp", "wavelets")
HEADS = ("linear", "mlp")  # with these, a pretrained model is a frozen step of the encoding
PRETRAINABLE = (*ARCHITECTURES, "transformer", *HEADS)
BERT = "google-bert/bert-base-uncased"


class ModelSettings(Holder):
    name: str = "compact"
    """`compact`, `cnn`, `bise-convnet`, `wavelets`, `mlp`, `linear`, `resnet18`, `mobilenet-v2`,
    `transformer`, your own `module:attribute`, or `memory` for a module given to
    `fl_debias.run`."""
    width: float = Field(default=1.0, gt=0, le=64)
    """Scales every layer of `compact`, `wavelets` and `mlp`."""
    depth: int = Field(default=3, ge=1, le=64)
    """Hidden layers of `mlp`."""
    init: Literal["default", "fan-out"] = "default"
    """How the convolutions of `compact`, `cnn` and `bise-convnet` start. `fan-out` is Kaiming's
    normal initialisation, scaled by each layer's outputs, as in the BISE authors' code."""
    pretrained: str | None = None
    """A model of timm or Hugging Face, by name or folder; `false` trains from scratch. `linear` and
    `mlp` learn from its frozen features. For `resnet18` and `mobilenet-v2`: `imagenet`, a
    .safetensors file or a repository of their weights. `transformer` starts from BERT base."""
    unfreeze: Annotated[int, Field(ge=0)] | Literal["all"] = 0
    """After the head is fitted, train this many of the pretrained model's last blocks, or `all`."""

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        return (
            name
            if ":" in name
            else one_of(name, [*IMAGE_MODELS, "mlp", "linear", "transformer", "memory"])
        )

    @field_validator("pretrained", mode="before")
    @classmethod
    def _locatable(cls, given: object) -> str | None:
        if given is None or (source := str(given)).lower() == "false":
            return None
        if source.lower() in ("true", "imagenet"):
            return "imagenet"
        path = Path(source).expanduser()
        return str(path.resolve()) if path.exists() else source

    @property
    def is_users(self) -> bool:
        return ":" in self.name or self.name == "memory"

    @property
    def backbone(self) -> str | None:
        """The frozen model whose features this one learns from."""
        if self.name not in HEADS:
            return None
        return IMAGENET if self.pretrained == "imagenet" else self.pretrained

    @property
    def checkpoint(self) -> str:
        """The transformer to load."""
        return BERT if self.pretrained in (None, "imagenet") else str(self.pretrained)


def example_inputs(schema: Schema, rows: int = 4) -> Tensor:
    """A made-up batch, for a server that has no data."""
    generator, shape = torch.Generator().manual_seed(0), (rows, *schema.encoding["shape"])
    if "tokenizer" in schema.encoding:
        return torch.randint(5, 20, shape, generator=generator)
    if not schema.encoding.get("integers"):
        return torch.randn(shape, generator=generator)
    # Every embedding has a 0 and a 1, and no row should be all padding.
    bits = torch.randint(2, shape, generator=generator)
    bits.view(rows, -1)[:, 0] = 1
    return bits


def build_model(
    settings: ModelSettings, schema: Schema, seed: int, with_weights: bool = True
) -> SplitModel:
    """In eval mode. Without `with_weights`, no pretrained weights are fetched."""
    name, shape, classes = settings.name, schema.encoding["shape"], schema.task.outputs
    if name in IMAGE_MODELS and schema.encoding["kind"] != "image":
        raise UserError(
            f"model.name={name} needs images, but the data is {schema.encoding['kind']}."
        )
    if settings.is_users:
        return _users_model(settings, schema, seed, with_weights)
    if (name == "transformer") != ("tokenizer" in schema.encoding):
        raise UserError("model.name=transformer and tokenised text go only with each other.")
    with seeds.seeded(seed, "model"):
        if name in ARCHITECTURES:
            model = vision_model(name, classes, settings.pretrained if with_weights else None)
        elif name == "transformer":
            model = transformer(settings.checkpoint, classes, with_weights)
        elif name == "compact":
            model = small.compact(shape, classes, settings.width)
        elif name == "wavelets":
            model = wavelet_net(shape, classes, settings.width)
        elif OPENED in schema.encoding:
            model = on_backbone(Backbone.of(schema.encoding), classes, settings.unfreeze)
        elif name == "linear":
            model = linear(shape, classes)
        elif name == "mlp":
            model = small.mlp(shape, classes, settings.width, settings.depth)
        else:
            model = (small.cnn if name == "cnn" else small.bise_convnet)(shape, classes)
        if settings.init == "fan-out" and name in INITIALISABLE:
            for layer in model.modules():
                if isinstance(layer, nn.Conv2d):
                    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return model.eval()


def _users_model(
    settings: ModelSettings, schema: Schema, seed: int, with_weights: bool
) -> SplitModel:
    # What a state_dict leaves out, such as a buffer that is not persistent, must be the same
    # wherever the model is built. So only the weights depend on the seed.
    model = _adopted(settings, schema, 0)
    if seed != 0 and with_weights:
        try:
            model.load_state_dict(_adopted(settings, schema, seed).state_dict())
        except RuntimeError as error:
            raise UserError(f"{settings.name} builds other layers each time: {error}") from error
    return model


def _adopted(settings: ModelSettings, schema: Schema, seed: int) -> SplitModel:
    classes = schema.task.outputs
    with seeds.seeded(seed, "model"):
        model = split(_users_module(settings, schema), example_inputs(schema), classes, schema.task)
    if model.head.out_features != classes:
        raise UserError(f"The model has {model.head.out_features} outputs for {classes} classes.")
    return model


def _users_module(settings: ModelSettings, schema: Schema) -> nn.Module:
    name = settings.name
    made = settings.held("model") if name == "memory" else import_attribute(name)
    if name != "memory" and not isinstance(made, nn.Module):
        try:
            made = made(tuple(schema.encoding["shape"]), schema.task.outputs)
        except Exception as error:
            raise UserError(
                f"model.name={name} must take (input_shape, classes) and return a model for "
                f"inputs of shape {schema.encoding['shape']}. It raised {failure(error)}."
            ) from error
    if not isinstance(made, nn.Module):
        raise UserError(f"The model must be an nn.Module, not {type(made).__name__}.")
    return made
