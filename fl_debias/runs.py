"""Start a run, or reopen one to continue or prune it. Nothing changes until all checks pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

from fl_debias.config.layers import Flat, presets, read_preset
from fl_debias.config.model import Config
from fl_debias.config.resolve import combine, to_flat
from fl_debias.errors import UserError
from fl_debias.launch.simulation import simulate
from fl_debias.preflight import survey
from fl_debias.rundir import RunFolder

# These steer the machinery, and may differ from one sitting of a run to the next.
OPERATIONAL = ("workers", "device", "timeout", "quorum")


def start(config: Config, out: Path, console: Console) -> RunFolder:
    RunFolder.require_vacant(out)
    found = survey(config)
    for note in found.notes:
        console.print(note)
    folder = found.create_folder(out)
    del found  # the data, which the launcher has no more use for
    with _claimed(folder):
        simulate(folder, console)
    return folder


def resume(folder: RunFolder, overrides: Flat, console: Console) -> None:
    with _claimed(folder):
        if reopen_to_resume(folder, overrides):
            simulate(folder, console)
        else:
            console.print("The run is complete; there is nothing to do.")


def prune(folder: RunFolder, overrides: Flat, console: Console) -> None:
    with _claimed(folder):
        console.print(f"The earlier results are kept in {reopen_to_prune(folder, overrides)}")
        simulate(folder, console)


def reopen_to_resume(folder: RunFolder, overrides: Flat) -> bool:
    """Whether there is anything to do."""
    before = folder.config()
    config = _changed(to_flat(before), overrides, "resume", ("rounds",))
    if config.rounds == before.rounds and folder.summary()["status"] == "completed":
        return False
    if config.rounds < folder.rounds_done():
        raise UserError(f"rounds={config.rounds}, but {folder.rounds_done()} are already done.")
    survey(config)
    if config.rounds != before.rounds and folder.result("global"):
        folder.archive(keep_global=False)
    folder.write_config(config)
    return True


def reopen_to_prune(folder: RunFolder, overrides: Flat) -> Path:
    """Where the earlier results went."""
    if folder.result("global") is None:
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
    survey(config)
    earlier = folder.archive(keep_global=True)
    folder.write_config(config)
    return earlier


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
