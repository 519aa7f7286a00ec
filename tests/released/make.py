"""How 975df7b/ was made. It runs only on commit 975df7b, with that checkout on PYTHONPATH:

python make.py FOLDER
"""

import contextlib
import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import script

from fl_debias.config import layers
from fl_debias.config.model import Config
from fl_debias.config.resolve import keys_of, resolve, to_yaml
from fl_debias.deployment.generate import deploy
from tests import grid
from tests.test_failures import Crash, crash, on_reply

TABLE = (
    *("data.path=visits.csv", "data.label=outcome", "data.bias=sex", "data.client=hospital"),
    *("rounds=4", "model.width=0.16", "analysis=false", "bise.steps=6", "bise.select=best"),
    "bise.finetune.steps=4",
)
STOPS = {
    "stopped-in-training": ("train.round", 8),
    "stopped-in-search": ("train.search", 23),
    "stopped-after-central-search": ("evaluate.stage", 4, "bise.where=central"),
}


def write_table(rows=300):
    rng = np.random.default_rng(0)
    sick = rng.random(rows) < 0.4
    columns = {
        "weight": (70 + 15 * sick + rng.normal(0, 10, rows)).round(1),
        "visits": rng.integers(0, 9, rows),
        "ward": np.where(rng.random(rows) < 0.3 + 0.4 * sick, "surgery", "ear"),
        "sex": np.where(rng.random(rows) < 0.2 + 0.6 * sick, "F", "M"),
        "hospital": rng.choice(["north", "east", "St Mary's"], rows),
        "outcome": np.where(sick, "yes", "no"),
    }
    pd.DataFrame(columns).to_csv("visits.csv", index=False)


def main():
    write_table()
    grid.run(Path("finished"), *TABLE, preset=None)
    grid.run(Path("with-plug-in"), *TABLE, "algorithm.name=plugin:FedMedian", preset=None)
    for name, (route, number, *extra) in STOPS.items():
        with contextlib.suppress(Crash):
            stop = on_reply(route, number, crash)
            grid.run(Path(name), *TABLE, *extra, preset=None, intercept=stop)
    script.extraction().save("pruned.safetensors")
    deploy("localhost:18443", ["north", "St Mary's"], Path("federation"))
    configs = {name: to_yaml(resolve(name, {})) for name in layers.presets()}
    Path("configs.json").write_text(json.dumps({"keys": list(keys_of(Config)), "presets": configs}))
    Path("expected.json").write_text(json.dumps(script.main(Path())))

    for pattern in ("*.key", "report.html", ".*.lock", "progress.json"):
        for path in Path().rglob(pattern):
            path.unlink()
    for path in (Path("configs.json"), *Path().glob("*/config.yaml")):
        path.write_text(path.read_text().replace(os.getcwd(), "/FIXTURES"))


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    main()
