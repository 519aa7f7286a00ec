"""Runs one ServerApp for a SuperLink, in place of Flower's SuperExec, and under the command.

Flower starts a run's process once the run is submitted, then Ray, and then the workers. Here all
of them load at once. The launcher says through files in the scratch folder when each may go on.
"""

import json
import sys
import time
from pathlib import Path

from fl_debias.launch import internals
from fl_debias.launch.tuning import prepare

RAY_FILE, RUN_FILE = "ray.json", "run-id"


def main(server_module: str, scratch: str, address: str, secret_file: str, *tls: str) -> None:
    """With the authority's certificate in `tls`, the SuperLink is a coordinator's."""
    secret = Path(secret_file).read_bytes()
    if tls:
        prepare("flwr.serverapp", server_module)
        run_id = int(_awaited(Path(scratch, RUN_FILE)))
        internals.run_server(address, secret, Path(tls[0]).read_bytes(), run_id)
        return
    prepare("ray", "flwr.simulation", server_module)
    if resources := json.loads(_awaited(Path(scratch, RAY_FILE))):
        internals.start_ray(resources)
    _awaited(Path(scratch, RUN_FILE))
    internals.run_simulation(address, secret)


def _awaited(path: Path) -> bytes:
    while not path.exists():
        time.sleep(0.03)
    return path.read_bytes()


if __name__ == "__main__":
    main(*sys.argv[1:])
