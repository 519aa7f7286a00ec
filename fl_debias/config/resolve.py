"""Combine a preset, a file and overrides into one checked Config."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from fl_debias.algorithms.registry import ALGORITHMS, AlgorithmSettings
from fl_debias.base.errors import UserError
from fl_debias.base.settings import did_you_mean
from fl_debias.base.storage import FORMAT
from fl_debias.config import effect, layers
from fl_debias.config.layers import Flat
from fl_debias.config.model import Config, is_state
from fl_debias.config.pretrained import LARGE, cutting_defaults, model_recipe, require_openable
from fl_debias.config.private import private_defaults, require_private_form
from fl_debias.data.forms.registry import FORMS, recognise
from fl_debias.data.own.roles import require_bands
from fl_debias.data.settings import DataSettings
from fl_debias.data.sources import require_holdout

M = TypeVar("M", bound=BaseModel)
_NAMING_CLIENTS = ("partition.file", "data.client", "coordinator", "sites")
_LABELLED = ("table", "text", "image-list", "arrays")  # by a column
_DEFAULT_MODEL = {"model.name": Config().model.name}
# Real sites come and go, and none of them should stop a run.
_ON_SITES = {"quorum": 0.5, "timeout": 1800, "privacy.secure": True}


class UnusedSetting(UserError):
    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"The setting '{key}' has no effect: {reason}.")
        self.key = key


def resolve(
    experiment: str | None, overrides: Flat, data: Any = None, kept: Flat | None = None
) -> Config:
    """`experiment` names a preset or a YAML file. With neither, and no data, it is the demo.

    `data` is an object in memory. What is `kept` from another run comes before any default.
    """
    path = Path(experiment or "")
    is_file = path.suffix.lower() in (".yaml", ".yml") or path.is_file()
    from_file, state = layers.read_file(path) if is_file else ({}, {})
    state.pop("data.columns", None)  # they are found in the data again
    state |= kept or {}
    if str((from_file | overrides).get("rounds")) == "0":
        state = {"data.as_held": True} | state
    require_settings(from_file | overrides)
    overrides = dict(overrides)
    preset = overrides.pop("preset", from_file.pop("preset", None) if is_file else experiment)
    if data is not None:
        if overrides.get("data.path") or overrides.get("coordinator") or overrides.get("sites"):
            raise UserError(
                "Data that is passed as data= goes with no data.path and no real sites."
            )
        for key in ("data.path", "data.in_memory"):
            from_file.pop(key, None)
            state.pop(key, None)
    base = _starting_point(preset, state | from_file | overrides, data) | state
    base = private_defaults(base, from_file | overrides)

    # An override may silence a file's value, unless that value never had an effect.
    given = from_file | overrides
    while True:
        try:
            return combine(base, given)
        except UnusedSetting as unused:
            if unused.key in overrides or _is_refused(base, from_file, unused.key):
                raise
            del given[unused.key]


def require_settings(given: Flat) -> None:
    for key in filter(is_state, given):
        raise UserError(f"'{key}' is not a setting: a run records it for itself.")


def combine(base: Flat, given: Flat) -> Config:
    """What has no effect is dropped from `base`, and refused in `given`."""
    given = {key: value for key, value in given.items() if not _is_empty_section(key, value)}
    flat = cutting_defaults(base, given) | given
    if given.get("partition.file") and "partition.kind" not in given:
        flat["partition.kind"] = "file"
    if "partition.shift" in given and "partition.kind" not in given:
        flat["partition.kind"] = "feature"
    for key, kind in (("partition.alpha", "dirichlet"), ("partition.classes", "pathological")):
        if key in given and "partition.kind" not in given and flat.get("partition.kind") == "iid":
            flat["partition.kind"] = kind
    if any(map(given.get, _NAMING_CLIENTS)) and "clients" not in given:
        flat.pop("clients", None)
    if flat.get("data.name") != base.get("data.name") and "data.path" not in given:
        flat.pop("data.path", None)
    _settle_algorithm(flat, base, given)

    config = _validate(flat)
    unused = effect.unused(config, flat)
    for key in given:
        if key in unused and (key != "model.pretrained" or config.model.pretrained):
            raise UnusedSetting(key, unused[key])
    config = _validate({key: value for key, value in flat.items() if key not in unused})
    _require_consistent(config)
    return config


def to_flat(config: Config) -> Flat:
    """Every setting that has an effect, defaults included."""
    everything = dict(layers.flatten(config.model_dump(mode="json")))
    own = config.algorithm.build().settings.model_dump(mode="json")
    everything |= layers.flatten(own, "algorithm.")
    unused = effect.unused(config, everything)
    return {key: value for key, value in everything.items() if key not in unused}


def to_yaml(config: Config) -> str:
    flat = to_flat(config)
    state = {key: flat.pop(key) for key in list(filter(is_state, flat))}
    document = {"format": FORMAT} | layers.nest(flat) | {"state": state}
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)


def keys_of(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from keys_of(field.annotation, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"


def _starting_point(preset: str | None, given: Flat, data: Any) -> Flat:
    """A preset's settings. For a user's own data, also what its form and size call for."""
    if given.get("coordinator") or given.get("sites"):
        return _starting_point_on_sites(preset, given) | _ON_SITES
    in_memory = data is not None or given.get("data.in_memory")
    if preset is None and not (given.get("data.name") or given.get("data.path") or in_memory):
        preset = "demo"
    base = layers.read_preset(str(preset)) | {"preset": preset} if preset else {}
    name = given.get("data.name") or base.get("data.name")
    is_own_file = given.get("data.path") and (name is None or name in FORMS)
    if not (is_own_file or in_memory or ":" in str(name)):
        return base or model_recipe(None, {}, given)[1]
    fields = layers.nest({key: given[key] for key in keys_of(Config) if key in given})
    settings = _check(DataSettings, fields.get("data", {}), "data.").holding(data)
    default, found = recognise(settings, given.get("data.name"))
    if not (base.get("data.name", "table") in FORMS or is_own_file):  # a benchmark keeps its recipe
        found = {key: value for key, value in found.items() if key.startswith("data.")}
    base = _with_preset(base, default, found, given)
    return {key: v for key, v in base.items() if key != "clients" or not found.get("data.client")}


def _starting_point_on_sites(preset: str | None, given: Flat) -> Flat:
    """The coordinator sees no data, so the settings alone must say what form it has."""
    base = layers.read_preset(str(preset)) | {"preset": preset} if preset else {}
    name = given.get("data.name") or base.get("data.name")
    if not (name is None or name in FORMS or ":" in name):
        return base or model_recipe(None, {}, given)[1]
    if not given.get("data.name") and (given.get("data.image") or given.get("data.text")):
        name = "image-list" if given.get("data.image") else "text"
    if name is None and not given.get("data.label"):
        raise UserError("Say what the sites' data is: set data.label, data.name or a preset.")
    name = name or "table"
    default = FORMS["datasets" if ":" in name else name].preset
    if given.get("model.name") == "mlp" and ":" in name:
        default = "own-table"
    found = {"data.image_size": LARGE} if name in ("image-list", "image-folders") else {}
    return _with_preset(base, default, found | {"data.name": name}, given)


def _with_preset(asked: Flat, default: str, found: Flat, given: Flat) -> Flat:
    """The preset that was `asked` for, or else the one that suits the data and the model."""
    preset, found = model_recipe(default, found, (asked and _DEFAULT_MODEL | asked) | given)
    return (asked or layers.read_preset(str(preset)) | {"preset": preset}) | found


def _is_refused(base: Flat, given: Flat, key: str) -> bool:
    try:
        combine(base, given)
    except UnusedSetting as unused:
        return unused.key == key
    except UserError:
        pass  # the overrides may mend it
    return False


def _is_empty_section(key: str, value: Any) -> bool:
    return value is None and any(known.startswith(f"{key}.") for known in keys_of(Config))


def _settle_algorithm(flat: Flat, base: Flat, given: Flat) -> None:
    """Check every key, which needs the algorithm: each brings settings of its own."""
    name = flat.get("algorithm.name", "fedavg")
    kind = _check(AlgorithmSettings, {"name": name}, "algorithm.").kind
    own = set(keys_of(kind.settings_type, "algorithm."))
    if name != base.get("algorithm.name"):  # one algorithm's mu is not another's
        for key in base.keys() - given.keys():
            if key.startswith("algorithm."):
                del flat[key]

    known = [*keys_of(Config), *own]
    for key in flat:
        if key in known:
            continue
        if any(key in keys_of(other.settings_type, "algorithm.") for other in ALGORITHMS.values()):
            raise UnusedSetting(key, f"algorithm.name is {name}")
        offered = [k for k in known if not is_state(k)]
        same_leaf = [k for k in offered if k.endswith(f".{key}") or k.startswith(f"{key}.")]
        hint = f"Did you mean '{same_leaf[0]}'?" if same_leaf else did_you_mean(key, offered)
        raise UserError(f"The setting '{key}' is unknown. {hint}")

    values = layers.nest({key: flat[key] for key in own & flat.keys()}).get("algorithm", {})
    checked = _check(kind.settings_type, values, "algorithm.")
    flat |= layers.flatten(checked.model_dump(mode="json"), "algorithm.")
    if not kind.takes_dbe and "dbe.enabled" not in given:
        flat["dbe.enabled"] = False
    if not kind.has_global_model and "bise.enabled" not in given:
        flat.pop("bise.enabled", None)


def _validate(flat: Flat) -> Config:
    if flat.get("privacy.epsilon") is not None:
        flat = flat | {"data.splitting": "independent"}
    # Sections are always validated, so that their default paths are made absolute here and now.
    config = _check(Config, {"data": {}} | layers.nest(flat))
    follows = {"backbone": config.model.backbone}
    if config.model.name == "transformer" and config.data.tokenizer is None:
        follows["tokenizer"] = config.model.checkpoint
    return config.model_copy(update={"data": config.data.model_copy(update=follows)})


def _check(model: type[M], values: dict[str, Any], prefix: str = "") -> M:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = prefix + ".".join(part for part in problem["loc"] if isinstance(part, str))
        cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if problem["type"] == "literal_error":
            choices = re.findall(r"'([^']+)'", problem["ctx"]["expected"])
            cause = f"it is unknown. {did_you_mean(str(problem['input']), choices)}"
        raise UserError(f"The setting {key}={problem['input']} is not valid: {cause}") from None


def _require_consistent(config: Config) -> None:
    name, kind = config.algorithm.name, config.algorithm.kind
    if config.dbe.enabled and not kind.takes_dbe:
        raise UnusedSetting("dbe.enabled", f"DBE does not combine with algorithm.name={name}")
    if config.bise.enabled and not kind.has_global_model:
        raise UnusedSetting("bise.enabled", f"algorithm.name={name} has no global model to prune")
    if config.thresholds and not kind.has_global_model:
        raise UnusedSetting("thresholds", f"algorithm.name={name} has no global model")
    if config.late_clients and not kind.has_global_model:
        raise UnusedSetting("late_clients", f"algorithm.name={name} has no global model to join")
    require_openable(config)
    has_weights = config.model.is_users or config.data.all_test
    if config.rounds == 0 and not has_weights:
        raise UserError(
            f"rounds=0 takes a trained model as it is, and model.name={config.model.name} has not "
            "been trained. Name yours as model.name=module:function, or pass model= in Python."
        )
    if config.partition.kind == "file" and config.partition.file is None:
        raise UserError("partition.kind=file needs partition.file.")
    if config.is_deployed and config.bise.where == "central" and not config.bise.data_path:
        raise UserError("No data leaves a real site, so bise.where=central needs bise.data_path.")
    if config.is_deployed and config.data.name in _LABELLED and not config.data.label:
        raise UserError("Set data.label to the column to predict.")
    if config.privacy.is_private:
        require_private_form(config)
    require_bands(config.data, config.is_deployed)
    if config.sites:
        require_holdout(config.data.holdout, config.sites)
    if config.clients is not None and config.late_clients >= config.clients:
        raise UserError(f"late_clients={config.late_clients} leaves no client to train.")
