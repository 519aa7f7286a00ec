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
from fl_debias.config.resolve import combine, require_settings, to_flat
from fl_debias.data.dataset import Schema
from fl_debias.debiasing.stages import GLOBAL
from fl_debias.folders.run import RunFolder
from fl_debias.inference.trained import encoding_run
from fl_debias.launch.simulation import simulate
from fl_debias.launch.sites import run_on_sites, serving_coordinator
from fl_debias.preflight import (
    Survey,
    forget_data,
    rehearse_own_code,
    require_runnable,
    survey,
    with_sites,
)


def start(config: Config, out: Path, console: Console) -> RunFolder:
    if config.data.all_test:
        raise UserError("These settings are an evaluation's. Use `fl-debias evaluate`.")
    return launch(create(config, out, console), console)


def create(config: Config, out: Path, console: Console) -> RunFolder:
    RunFolder.require_vacant(out)
    run = encoding_run(config.model.thing)
    if run and not config.rounds and config.data.form != "datasets":
        raise UserError(
            f"This model takes its inputs as {run} encodes them, and not as your data holds "
            "them. Pass that run to `evaluate`, or debias it with `prune`."
        )
    if config.is_deployed:
        require_reachable(config)
        serving_coordinator(config := with_sites(config))
        return RunFolder.create(out, config)
    found = _survey(config)
    for note in found.notes:
        console.print(note)
    return found.create_folder(out)


def launch(folder: RunFolder, console: Console) -> RunFolder:
    with _claimed(folder):
        _launch(folder, console)
    return folder


def resume(folder: RunFolder, overrides: Flat, console: Console) -> None:
    with _claimed(folder):
        if reopen_to_resume(folder, overrides):
            _announce_rate(folder, console)
            _launch(folder, console)
        else:
            console.print("The run is complete; there is nothing to do.")


def prune(folder: RunFolder, overrides: Flat, console: Console) -> None:
    with _claimed(folder):
        console.print(f"The earlier results are kept in {reopen_to_prune(folder, overrides)}")
        _launch(folder, console)


def reopen_to_resume(folder: RunFolder, overrides: Flat) -> bool:
    """Whether there is anything to do."""
    before, done = folder.config(), folder.rounds_done()
    stored, past = to_flat(before), [before.train.rate(n + 1, before.rounds) for n in range(done)]
    extends = (
        combine(stored, {"rounds": overrides.get("rounds", before.rounds)}).rounds != before.rounds
    )
    if extends:
        _require_unspent(before, "More rounds")
    if extends and before.train.schedule == "cosine":  # or the rate would jump to a longer cosine
        stored |= {"train.past_rates": past, "train.restart_lr": None}
    allowed = () if before.data.all_test else ("rounds", *["train.restart_lr"] * extends)
    config = _changed(stored, overrides, "resume", allowed)
    is_complete = folder.summary()["status"] == "completed" and not folder.undelivered()
    if is_complete and not extends:
        return False
    if config.rounds < done:
        raise UserError(f"rounds={config.rounds}, but {done} are already done.")
    _check_again(folder, config)
    if extends and folder.result(GLOBAL.name):
        folder.archive(keep_global=False)
    folder.write_config(config)
    return True


def reopen_to_prune(folder: RunFolder, overrides: Flat) -> Path:
    """Where the earlier results went."""
    if folder.given():
        raise UserError("An evaluation changes no model. To debias one, run it with rounds=0.")
    if folder.result(GLOBAL.name) is None:
        raise UserError(f"{folder.path} has not finished training. Use `fl-debias resume` first.")
    _require_unspent(before := folder.config(), "Pruning anew")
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


def _require_unspent(config: Config, what: str) -> None:
    if epsilon := config.privacy.epsilon:
        raise UserError(
            f"{what} would need more privacy, and this run's budget, privacy.epsilon={epsilon:g}, "
            "is spent on the settings that it began with. Start a new run; the two epsilons add up."
        )


def _announce_rate(folder: RunFolder, console: Console) -> None:
    config, done = folder.config(), folder.rounds_done()
    if 0 < len(config.train.past_rates) == done < config.rounds:
        console.print(
            f"The learning rate goes on at {config.train.rate(done + 1, config.rounds):.2g} and "
            f"falls along a cosine; the run began at {config.train.lr:g}. "
            "To choose it, pass train.restart_lr with rounds."
        )


def _launch(folder: RunFolder, console: Console) -> None:
    config = folder.config()
    if config.engine == "flower":
        (run_on_sites if config.is_deployed else simulate)(APP, folder, console)
        return
    from fl_debias.commands.inline import run_inline  # a launcher has no use for the two apps

    try:
        run_inline(folder, console)
    finally:
        forget_data()


def _survey(config: Config) -> Survey:
    found = survey(config)
    require_reachable(config)
    return found


def require_reachable(config: Config) -> None:
    if config.is_deployed and config.model.name == "memory":
        raise UserError(
            "Real sites cannot reach a module in memory. Install a function that returns it, "
            "there and here, and name that: model='module:function'."
        )
    if config.engine == "flower" and (config.data.in_memory or config.model.name == "memory"):
        raise UserError("Flower's processes cannot reach objects in memory: use engine=inline.")


def _check_again(folder: RunFolder, config: Config) -> None:
    if config.is_deployed != folder.config().is_deployed:
        raise UserError("A run cannot move between simulation and real sites.")
    config = folder.lent.attached(config)
    if config.is_deployed:
        serving_coordinator(config)
    if config.data.all_test:  # start-up checks the data against its model
        require_reachable(config)
    elif not config.is_deployed:
        _survey(config)
    elif folder.roster_file.exists():
        roster = storage.read_json(folder.roster_file)
        schema, counts = Schema(**roster["schema"]), torch.tensor(roster["counts"])
        require_runnable(config, schema, roster["sizes"], counts)
        rehearse_own_code(config, schema)


def _changed(stored: Flat, overrides: Flat, command: str, allowed: tuple[str, ...]) -> Config:
    require_settings(overrides)
    config = combine(stored, overrides)
    require_among(overrides, command, allowed)
    return config


def require_among(overrides: Flat, command: str, allowed: tuple[str, ...]) -> None:
    for key in overrides:
        if not key.startswith((*allowed, *OPERATIONAL)):
            names = ", ".join(name + "*" * name.endswith(".") for name in (*allowed, *OPERATIONAL))
            raise UserError(f"`{command}` cannot change '{key}', only {names}.")


@contextmanager
def _claimed(folder: RunFolder) -> Iterator[None]:
    folder.require_trusted()
    folder.require_writable()
    storage.make_private_folder(folder.path)
    with folder.lock("launcher", patience=1):
        with folder.lock("server", patience=15):  # a killed launcher's server soon follows it
            pass
        yield
