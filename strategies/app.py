"""The ServerApp: from Flower's run config to a finished run folder."""

import contextlib
import logging
import shlex
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fl_debias.config.layers import read_overrides
from fl_debias.config.resolve import resolve
from fl_debias.errors import RunError, UserError
from fl_debias.preflight import survey
from fl_debias.report.terminal import summary_text
from fl_debias.rundir import RunFolder
from strategies.nodes import wait_for_nodes
from strategies.pipeline import run_experiment

app = ServerApp()
log = logging.getLogger("flwr")


@app.main()
def main(grid: Grid, context: Context) -> None:
    request = {key: str(value) for key, value in context.run_config.items()}
    if request["resume"]:
        folder, nodes = RunFolder.open(Path(request["resume"])), None
    else:
        folder, nodes = _new_run(grid, request)
    with folder.lock():
        try:
            run_experiment(grid, nodes or wait_for_nodes(grid, folder.config().clients), folder)
        except Exception as error:
            expected = isinstance(error, RunError | UserError)
            with contextlib.suppress(RunError):  # the disk may be what failed
                status = "refused" if isinstance(error, UserError) else "failed"
                folder.set_status(status, str(error) if expected else repr(error))
            raise
    log.info("\n%s", summary_text(folder))


def _new_run(grid: Grid, request: dict[str, str]) -> tuple[RunFolder, list[int]]:
    """For a plain `flwr run`. Unless told otherwise, it uses the nodes that are present."""
    experiment, overrides = request["experiment"], read_overrides(shlex.split(request["settings"]))
    config = resolve(experiment or None, overrides)
    count_is_fixed = (
        "clients" in overrides
        or config.partition.file
        or config.data.client
        or Path(experiment).is_file()
    )
    if not count_is_fixed:
        config = config.model_copy(update={"clients": len(wait_for_nodes(grid, None))})
    found = survey(config)
    nodes = wait_for_nodes(grid, found.config.clients)
    out = (
        Path(request["out"])
        if request["out"]
        else RunFolder.new_path(Path(experiment).stem or "run")
    )
    folder = found.create_folder(out)
    log.info("Run folder: %s", folder.path)
    return folder, nodes
