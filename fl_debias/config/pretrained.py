"""The recipe that goes with a model, and when a pretrained one is the default."""

from fl_debias.base.settings import Flat
from fl_debias.data.backbones.files import FOR_IMAGES, FOR_TEXTS
from fl_debias.models.build import HEADS
from fl_debias.models.vision import ARCHITECTURES

LARGE = 64  # pixels; smaller images are learnt from scratch
# Whoever sets one of these means a network that sees the pixels or the words.
_FROM_SCRATCH = (
    *("model.width", "model.depth", "model.init", "data.pixels", "data.tokenizer"),
    *("train.augment", "bise.augment", "bise.finetune.augment"),
)


def model_recipe(preset: str | None, found: Flat, given: Flat) -> tuple[str | None, Flat]:
    """The `preset` and the settings that were `found` for the data, changed to suit the model."""
    name, pretrained = given.get("model.name"), given.get("model.pretrained")
    is_named = str(pretrained).lower() not in ("none", "false")
    on_data = {key: value for key, value in found.items() if key.startswith("data.")}
    if given.get("data.all_test"):
        return preset, found
    if str(given.get("rounds")) == "0":
        return preset, found | {"data.as_held": True, "data.pixels": "unit"}
    if name == "transformer":
        return "own-transformer", on_data
    if name in ARCHITECTURES and is_named:
        size = {"data.image_size": 224} if found.get("data.image_size") == LARGE else {}
        return "own-imagenet", on_data | size | {"data.pixels": "imagenet"}

    on_data.pop("data.image_size", None)  # a backbone has its own
    if is_named and name in (None, *HEADS):
        return "own-pretrained", on_data | {"model.name": "linear"}
    is_open = "model.pretrained" not in given and given.keys().isdisjoint(_FROM_SCRATCH)
    if is_open and name in (None, "linear") and (default := _default(preset, found, given)):
        return "own-pretrained", on_data | {"model.pretrained": default}
    return preset, found


def _default(preset: str | None, found: Flat, given: Flat) -> str | None:
    if preset == "own-text":
        return FOR_TEXTS
    asked = str(given.get("data.image_size"))
    side = min(found.get("data.image_size", 0), int(asked) if asked.isdecimal() else LARGE)
    return FOR_IMAGES if side >= LARGE else None
