"""Start a run, or reopen one to continue or prune it. Nothing changes until all checks pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from rich.console import Console

from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.commands.apps import APP
from fl_debias.config.layers import Flat, presets, read_preset
from fl_debias.config.model import OPERATIONAL, Config
from fl_debias.config.resolve import combine, to_flat
from fl_debias.data.dataset import Schema
from fl_debias.debiasing.stages import GLOBAL
from fl_debias.folders.run import RunFolder
from fl_debias.launch.simulation import simulate
from fl_debias.launch.sites import run_on_sites, serving_coordinator
from fl_debias.preflight import require_runnable, survey, with_sites


def start(config: Config, out: Path, console: Console) -> RunFolder:
    RunFolder.require_vacant(out)
    if config.is_deployed:
        serving_coordinator(config := with_sites(config))
        folder = RunFolder.create(out, config)
    else:
        found = survey(config)
        for note in found.notes:
            console.print(note)
        folder = found.create_folder(out)
        del found  # the data, which the launcher has no more use for
    with _claimed(folder):
        _launch(folder, console)
    return folder


def resume(folder: RunFolder, overrides: Flat, console: Console) -> None:
    with _claimed(folder):
        if reopen_to_resume(folder, overrides):
            _launch(folder, console)
        else:
            console.print("The run is complete; there is nothing to do.")


def prune(folder: RunFolder, overrides: Flat, console: Console) -> None:
    with _claimed(folder):
        console.print(f"The earlier results are kept in {reopen_to_prune(folder, overrides)}")
        _launch(folder, console)


def reopen_to_resume(folder: RunFolder, overrides: Flat) -> bool:
    """Whether there is anything to do."""
    before = folder.config()
    config = _changed(to_flat(before), overrides, "resume", ("rounds",))
    is_complete = folder.summary()["status"] == "completed" and not folder.undelivered()
    if config.rounds == before.rounds and is_complete:
        return False
    if config.rounds < folder.rounds_done():
        raise UserError(f"rounds={config.rounds}, but {folder.rounds_done()} are already done.")
    _check_again(folder, config)
    if config.rounds != before.rounds and folder.result(GLOBAL.name):
        folder.archive(keep_global=False)
    folder.write_config(config)
    return True


def reopen_to_prune(folder: RunFolder, overrides: Flat) -> Path:
    """Where the earlier results went."""
    if folder.result(GLOBAL.name) is None:
        raise UserError(f"{folder.path} has not finished training. Use `fl-debias resume` first.")
    before = folder.config()
    # A run without BISE stores none of its settings, so its preset supplies them.
    preset = read_preset(before.preset) if before.preset in presets() else {}
    recipe = {key: value for key, value in preset.items() if key.startswith("bise.")}
    config = _changed(
        recipe | to_flat(before), {"bise.enabled": True} | overrides, "prune", ("bise.",)
    )
    if not config.debiases:
        raise UserError("With bise.enabled=false there is nothing to prune.")
    _check_again(folder, config)
    earlier = folder.archive(keep_global=True)
    folder.write_config(config)
    return earlier


def _launch(folder: RunFolder, console: Console) -> None:
    (run_on_sites if folder.config().is_deployed else simulate)(APP, folder, console)


def _check_again(folder: RunFolder, config: Config) -> None:
    if config.is_deployed != folder.config().is_deployed:
        raise UserError("A run cannot move between simulation and real sites.")
    if not config.is_deployed:
        survey(config)
        return
    serving_coordinator(config)
    if folder.roster_file.exists():
        roster = storage.read_json(folder.roster_file)
        schema, counts = Schema(**roster["schema"]), torch.tensor(roster["counts"])
        require_runnable(config, schema, roster["sizes"], counts)


def _changed(stored: Flat, overrides: Flat, command: str, allowed: tuple[str, ...]) -> Config:
    config = combine(stored, overrides)
    for key in overrides:
        if not key.startswith((*allowed, *OPERATIONAL)):
            names = ", ".join(name + "*" * name.endswith(".") for name in (*allowed, *OPERATIONAL))
            raise UserError(f"`{command}` cannot change '{key}', only {names}.")
    return config


@contextmanager
def _claimed(folder: RunFolder) -> Iterator[None]:
    with folder.lock("launcher"):
        with folder.lock("server", patience=15):  # a killed launcher's server soon follows it
            pass
        yield
