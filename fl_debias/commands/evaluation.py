"""`evaluate`: a run that trains nothing, and scores a given model on every row."""

from contextlib import suppress
from pathlib import Path

from rich.console import Console

from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.base.settings import Flat, flatten
from fl_debias.commands import runs
from fl_debias.config.model import Config
from fl_debias.config.resolve import resolve
from fl_debias.data.inputs.joined import COLUMNS
from fl_debias.data.own.known import as_trained
from fl_debias.data.settings import OWN
from fl_debias.debiasing.stages import GIVEN
from fl_debias.folders.run import Lent, RunFolder
from fl_debias.inference.exported import read_export
from fl_debias.inference.trained import Trained
from fl_debias.launch.sites import serving_coordinator
from fl_debias.preflight import forget_data, shards_of, with_sites

_ALLOWED = (
    *("data.", "partition.", "privacy.secure", "sites", "clients", "goal", "suspects", "seed"),
    "threads",
)
_NO_TRAINING: Flat = {
    "data.all_test": True,
    "rounds": 0,
    "engine": "inline",
    "partition.kind": "iid",
    "partition.min_size": 1,
    **dict.fromkeys(("analysis", "dbe.enabled", "bise.enabled"), False),
}
_AS_HELD: Flat = {"data.as_held": True, "data.pixels": "unit"}
_OF_THE_OLD_ROWS = {"path", "in_memory", "cache", "holdout", "split", "share", "sheet", "encoding"}
_OPTIONAL_ROLES = "data.client", "data.group", "data.audit"


def start(
    source: Path | None,
    overrides: Flat,
    out: Path | None,
    console: Console,
    lent: Lent,
    stage: str | None = None,
    client: str | None = None,
) -> RunFolder:
    """`source` is a run folder, an export or `module:attribute`. None stands for `lent.model`."""
    runs.require_among(overrides, "evaluate", _ALLOWED)
    RunFolder.require_vacant(out := out or RunFolder.new_path("evaluation"))
    if source and source.is_dir():
        trained = Trained.of(RunFolder.open(source, lent), stage, client)
    elif stage or client:
        raise UserError("Only a run folder has stages and clients to choose from.")
    elif source and (source.exists() or ":" not in source.name):
        trained = read_export(source, lent)
    else:
        config = _config(_AS_HELD, overrides | {"model.name": str(source or "memory")}, lent)
        return runs.launch(runs.create(config, out, console), console)

    config, notes = _checked(trained, overrides, lent)
    folder = RunFolder.create(out, config)
    storage.write_json(folder.notes_file, {"notes": notes})
    trained.saved.save(folder.models / GIVEN.name)
    return runs.launch(folder, console)


def _checked(trained: Trained, overrides: Flat, lent: Lent) -> tuple[Config, list[str]]:
    """The settings, and the notes on reading the data. Real sites check theirs at start-up."""
    kept = _kept(trained, lent.data is not None)
    without = {key: value for key, value in kept.items() if key not in _OPTIONAL_ROLES}
    lent.require_trusted({k: v for k, v in kept.items() if k not in overrides}, Path("The model"))
    with suppress(UserError):  # new data need not name its sites, its people or what was audited
        return _read(trained, _config(kept, overrides, lent))
    return _read(trained, _config(without, overrides, lent))


def _kept(trained: Trained, is_in_memory: bool) -> Flat:
    """What makes new rows be read as those that the model was trained on."""
    schema = trained.saved.schema
    table = schema.encoding.get("parts", {}).get(COLUMNS, schema.encoding)
    data = as_trained(trained.data, table)
    kept = dict(flatten(data.model_dump(mode="json", exclude=_OF_THE_OLD_ROWS), "data."))
    if is_in_memory and data.form == "datasets":
        kept["data.name"] = "datasets"
    kept |= flatten(trained.saved.settings.model_dump(), "model.")
    if columns := [*table.get("numeric", ()), *table.get("categorical", ())]:
        kept |= {f"data.{sort}": list(table[sort]) for sort in ("numeric", "categorical")}
        kept |= {"data.features": columns, "data.bias_as_feature": True, "data.ignore": []}
    return kept | {"data.task": schema.target["kind"]}


def _config(kept: Flat, overrides: Flat, lent: Lent) -> Config:
    has_data = lent.data is not None or any(map(overrides.get, ("data.path", "coordinator")))
    if not has_data and kept.get("data.name", OWN[0]) in OWN:
        raise UserError(
            "Say which rows to score: data.path=..., or coordinator=... for real sites."
        )
    config = resolve(None, overrides, lent.data, kept | _NO_TRAINING)
    is_dealt = not (config.is_deployed or config.data.client or config.partition.file)
    if is_dealt and not (config.privacy.secure or "clients" in overrides):
        config = config.model_copy(update={"clients": 1})
    return lent.attached(config)


def _read(trained: Trained, config: Config) -> tuple[Config, list[str]]:
    runs.require_reachable(config)
    if config.is_deployed:
        serving_coordinator(config := with_sites(config))
        return config, []
    forget_data()
    shards = shards_of(config)
    dataset = next(iter(shards.values())).dataset
    return config.model_copy(update={"clients": len(shards)}), dataset.notes
