"""The ServerApp: from Flower's run config to a finished run folder."""

import logging
import os
import shlex
import time
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fl_debias.base.errors import UserError
from fl_debias.config.layers import read_overrides
from fl_debias.config.resolve import resolve
from fl_debias.folders.run import Lent, RunFolder
from fl_debias.preflight import forget_data, survey, with_sites
from fl_debias.report.terminal import summary_text
from strategies.federation.flower import SimulatedNodes, Sites, simulated_nodes
from strategies.federation.transport import Transport
from strategies.pipeline import recording_failure, run_experiment

app = ServerApp()
log = logging.getLogger("flwr")


@app.main()
def main(grid: Grid, context: Context) -> None:
    request = {key: str(value) for key, value in context.run_config.items()}
    folder = _old_run(request) if request["resume"] else _new_run(grid, request)
    while True:
        with recording_failure(folder):
            try:
                run_experiment(transport(grid, folder, int(request["workers"] or 0)), folder)
            except Exception:
                log.exception("The run failed")  # once it is marked, the launcher stops listening
                raise
        if not request.get("next"):
            break
        forget_data()
        folder = _next_run(Path(request["next"]))
    log.info("\n%s", summary_text(folder))


def _next_run(file: Path) -> RunFolder:
    """The launcher names a grid's runs one by one, and in the end stops this process."""
    while not file.exists():
        time.sleep(0.05)
    path = Path(os.fsdecode(file.read_bytes()))
    file.unlink()
    return RunFolder(path)


def _old_run(request: dict[str, str]) -> RunFolder:
    if "next" in request:  # from the launcher, which has checked it
        return RunFolder(Path(request["resume"]))
    folder = RunFolder.open(Path(request["resume"]), Lent(trust=request.get("trust", "").split()))
    folder.require_trusted()
    folder.require_writable()
    return folder


def transport(grid: Grid, folder: RunFolder, workers: int = 0) -> Transport:
    if (config := folder.config()).is_deployed:
        return Sites(grid, folder)
    return SimulatedNodes(grid, simulated_nodes(grid), config, workers)


def _new_run(grid: Grid, request: dict[str, str]) -> RunFolder:
    """For a plain `flwr run`, where a node is a client. By default it uses those present."""
    experiment, overrides = request["experiment"], read_overrides(shlex.split(request["settings"]))
    config = resolve(experiment or None, overrides)
    if overrides.get("engine") == "inline":
        raise UserError("engine=inline runs without Flower: start it with `fl-debias run`.")
    out = Path(request["out"] or RunFolder.new_path(Path(experiment).stem or "run"))
    log.info("Run folder: %s", out.resolve())
    if config.is_deployed:
        return RunFolder.create(out, with_sites(config))
    nodes, names_clients = len(simulated_nodes(grid)), config.partition.file or config.data.client
    if not ("clients" in overrides or names_clients or Path(experiment).is_file()):
        config = config.model_copy(update={"clients": nodes})
    found = survey(config)
    if (wanted := len(found.shards)) > nodes:
        raise UserError(
            f"The run needs {wanted} clients, but the federation has {nodes} nodes. Pass "
            f"--federation-config 'num-supernodes={wanted}' to flwr run."
        )
    return found.create_folder(out)
