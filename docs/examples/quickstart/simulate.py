"""`flwr run` on this app, with Flower and Ray kept on this machine. Arguments are passed on."""

import json
import sys
from pathlib import Path

from digits_app.task import CLIENTS

from fl_debias.launch.processes import ProcessTree
from fl_debias.launch.simulation import start_superlink

federation = f"num-supernodes={CLIENTS} client-resources-num-cpus=1"
command = ["flwr", "run", str(Path(__file__).parent), "--stream", "--federation-config", federation]

with ProcessTree(log=None) as tree:
    start_superlink(tree)
    tree.start([*command, *sys.argv[1:]]).wait()
    # `flwr run` exits with 0 even if the ServerApp fails.
    runs = json.loads(tree.output(["flwr", "ls", "--format", "json"]))["runs"]
sys.exit([run["status"] for run in runs] != ["finished:completed"])
