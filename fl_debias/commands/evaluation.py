"""`evaluate`: a run that trains nothing, and scores a given model on every row."""

from contextlib import suppress
from pathlib import Path

import torch
from rich.console import Console

from bise_pruning.graph.calling import failure
from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.base.settings import Flat, flatten
from fl_debias.commands import runs
from fl_debias.config.model import Config
from fl_debias.config.resolve import resolve
from fl_debias.data.inputs.joined import COLUMNS
from fl_debias.data.own.known import as_trained
from fl_debias.data.settings import BENCHMARKS
from fl_debias.debiasing.stages import GIVEN
from fl_debias.folders.run import Lent, RunFolder
from fl_debias.inference.exported import read_export
from fl_debias.inference.trained import Trained
from fl_debias.launch.sites import serving_coordinator
from fl_debias.preflight import forget_data, shards_of, with_sites
from fl_debias.startup.names import describe
from fl_debias.startup.schema import Agreement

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
    kept = _kept(trained, overrides, lent.data is not None)
    lent.require_trusted({k: v for k, v in kept.items() if k not in overrides}, Path("The model"))
    if optional := kept.keys() & _OPTIONAL_ROLES:
        with suppress(UserError):  # new data need not name its sites, its people or the audits
            return _read(trained, _config(kept, overrides, lent))
    return _read(trained, _config({k: kept[k] for k in kept.keys() - optional}, overrides, lent))


def _kept(trained: Trained, overrides: Flat, is_in_memory: bool) -> Flat:
    """What makes new rows be read as those that the model was trained on."""
    schema = trained.saved.schema
    table = schema.encoding.get("parts", {}).get(COLUMNS, schema.encoding)
    data = as_trained(trained.data, table).model_dump(mode="json", exclude=_OF_THE_OLD_ROWS)
    if "data.bias" in overrides:
        if "offsets" in trained.saved.weights:
            raise UserError("The thresholded model needs its own data.bias. Use data.audit.")
        del data["bands"]
    if is_in_memory and ":" in data["name"]:
        data["name"] = "datasets"
    elif data["name"].startswith("image-") and (is_in_memory or "data.path" in overrides):
        del data["name"]  # a list serves as well as folders
    if columns := [*table.get("numeric", ()), *table.get("categorical", ())]:
        data |= {sort: list(table[sort]) for sort in ("numeric", "categorical")}
        data |= {"features": columns, "bias_as_feature": True, "ignore": []}
    data = {key: own for key, own in data.items() if own not in (None, []) or key == "image_size"}
    sections = {"data": data | {"task": schema.target["kind"]}}
    return dict(flatten(sections | {"model": trained.saved.settings.model_dump()}))


def _config(kept: Flat, overrides: Flat, lent: Lent) -> Config:
    is_named = any(map(overrides.get, ("data.path", "data.name", "coordinator", "sites")))
    if not (is_named or lent.data is not None or kept.get("data.name") in BENCHMARKS):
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
    told = {name: describe(shard, config) for name, shard in shards.items()}
    schema, first = (
        Agreement(told, config, trained.saved.schema).form(),
        next(iter(shards.values())),
    )
    if "offsets" in trained.saved.weights and schema.biases != trained.saved.schema.biases:
        raise UserError(f"The thresholded model has lines only for {trained.saved.schema.biases}.")
    try:
        with torch.no_grad():
            trained.network.extractor(first.encode(schema).test.fetch(torch.arange(1)))
    except (RuntimeError, ValueError, LookupError) as error:
        raise UserError(f"The model cannot take these inputs: {failure(error)}.") from error
    return config.model_copy(update={"clients": len(shards)}), first.dataset.notes
