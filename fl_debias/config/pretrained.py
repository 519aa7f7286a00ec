"""The recipe that goes with a model, and when a pretrained one is the default."""

from fl_debias.base.errors import UserError
from fl_debias.base.settings import Flat
from fl_debias.config.model import Config
from fl_debias.data.backbones.files import FOR_IMAGES, FOR_TEXTS
from fl_debias.models.build import HEADS
from fl_debias.models.vision import ARCHITECTURES

LARGE = 64  # pixels; smaller images are learnt from scratch
# Whoever sets one of these means a network that sees the pixels or the words.
_FROM_SCRATCH = {
    *("model.width", "model.depth", "model.init", "data.pixels", "data.tokenizer"),
    *("train.augment", "bise.augment", "bise.finetune.augment"),
}
_TARGETS = "bise.mac_sparsity", "bise.sparsity"
# Each row of a step passes through the backbone, and each baseline needs features of its own.
_CUTTING: Flat = {
    "bise.enabled": True,
    "bise.steps": 2,
    "bise.batch_size": 64,
    "bise.multiple": 16,
    "bise.baselines": [],
    "bise.finetune.enabled": False,
}


def model_recipe(preset: str | None, found: Flat, given: Flat) -> tuple[str | None, Flat]:
    """The `preset` and the settings that were `found` for the data, changed to suit the model."""
    name, pretrained = given.get("model.name"), given.get("model.pretrained")
    is_named = str(pretrained).lower() not in ("none", "false")
    on_data = {key: value for key, value in found.items() if key.startswith("data.")}
    if given.get("data.all_test"):
        return preset, found
    if str(given.get("rounds")) == "0":
        return preset, found | {"data.pixels": "unit"}
    if name == "transformer":
        return "own-transformer", on_data
    if name in ARCHITECTURES and is_named:
        size = {"data.image_size": 224} if found.get("data.image_size") == LARGE else {}
        return "own-imagenet", on_data | size | {"data.pixels": "imagenet"}

    on_data.pop("data.image_size", None)  # a backbone has its own
    unfreezes = str(given.get("model.unfreeze", 0)) != "0"
    own = "own-unfrozen" if unfreezes else "own-pretrained"
    if is_named and name in (None, *HEADS):
        return own, on_data | {"model.name": "linear"}
    is_open = "model.pretrained" not in given and (unfreezes or _FROM_SCRATCH.isdisjoint(given))
    if is_open and name in (None, "linear") and (default := _default(preset, found, given)):
        return own, on_data | {"model.pretrained": default}
    return preset, found


def cutting_defaults(base: Flat, given: Flat) -> Flat:
    """`base` suits a search among cached features, and `given` may ask to cut the backbone."""
    flat = base | given
    has_backbone = flat.get("model.name") == "linear" and flat.get("model.pretrained")
    is_asked = any(map(given.get, _TARGETS)) and not any(map(base.get, _TARGETS))
    return base | _CUTTING if has_backbone and is_asked else base


def _default(preset: str | None, found: Flat, given: Flat) -> str | None:
    if preset == "own-text":
        return FOR_TEXTS
    asked = str(given.get("data.image_size"))
    side = min(found.get("data.image_size", 0), int(asked) if asked.isdecimal() else LARGE)
    return FOR_IMAGES if side >= LARGE else None


def cuts_backbone(config: Config) -> bool:
    """Whether BISE searches a frozen backbone, and not its cached features."""
    is_frozen = config.model.name == "linear" and config.data.backbone and not config.model.unfreeze
    return bool(is_frozen and (config.bise.mac_sparsity or config.bise.sparsity))


def require_openable(config: Config) -> None:
    if config.model.unfreeze and not (config.model.name == "linear" and config.data.backbone):
        raise UserError("model.unfreeze needs a pretrained model under model.name=linear.")
    if not (config.model.unfreeze or cuts_backbone(config)):
        return
    for is_wrong, cause in (
        (config.privacy.is_private, "privacy.epsilon"),
        (config.bise.where == "central", "bise.where=central"),
        (config.partition.kind == "feature", "partition.kind=feature"),
    ):
        if is_wrong:
            raise UserError(f"With {cause}, a pretrained model can be neither unfrozen nor cut.")
