"""The ServerApp: from Flower's run config to a finished run folder."""

import contextlib
import logging
import shlex
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fl_debias.base.errors import RunError, UserError
from fl_debias.config.layers import read_overrides
from fl_debias.config.resolve import resolve
from fl_debias.folders.run import RunFolder
from fl_debias.preflight import survey, with_sites
from fl_debias.report.terminal import summary_text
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
    with folder.lock(patience=5):  # the launcher tries it, to see whether this app is alive
        try:
            if nodes is None and not folder.config().is_deployed:
                nodes = wait_for_nodes(grid, folder.config().clients)
            run_experiment(grid, nodes, folder, int(request["workers"] or 0))
        except Exception as error:
            expected = isinstance(error, RunError | UserError)
            with contextlib.suppress(RunError):  # the disk may be what failed
                status = "refused" if isinstance(error, UserError) else "failed"
                folder.set_status(status, str(error) if expected else repr(error))
            raise
    log.info("\n%s", summary_text(folder))


def _new_run(grid: Grid, request: dict[str, str]) -> tuple[RunFolder, dict[str, int] | None]:
    """For a plain `flwr run`. Unless told otherwise, it uses the nodes that are present."""
    experiment, overrides = request["experiment"], read_overrides(shlex.split(request["settings"]))
    config = resolve(experiment or None, overrides)
    out = Path(request["out"] or RunFolder.new_path(Path(experiment).stem or "run"))
    log.info("Run folder: %s", out.resolve())
    if config.is_deployed:
        return RunFolder.create(out, with_sites(config)), None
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
    return found.create_folder(out), nodes
