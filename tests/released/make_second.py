"""How 126546d/ was made. It runs only on that commit, with its checkout on PYTHONPATH:

python make_second.py FOLDER
"""

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import script
from PIL import Image

from fl_debias import Predictor
from fl_debias.commands.runs import reopen_to_prune, reopen_to_resume
from fl_debias.config import layers
from fl_debias.config.model import Config
from fl_debias.config.resolve import keys_of, resolve, to_yaml
from fl_debias.folders.run import RunFolder
from tests.support import runs
from tests.support.grid import Crash, SiteGrid, crash, on_reply

HERE = Path(__file__).resolve().parent
ROLES = "data.label=outcome", "data.bias=sex"
SMALL = "rounds=4", "model.width=0.16", "bise.steps=6", "bise.finetune.steps=4", "bise.baselines=[]"
TABLE = "data.path=visits.csv", "data.client=hospital", "analysis=false", *ROLES, *SMALL
PLAIN = "rounds=2", "clients=2", "analysis=false"
PRIVATE = "privacy.secure=true", "privacy.epsilon=8", "privacy.steps=8", "privacy.sampling=0.3"


def write_data():
    rng, visits = np.random.default_rng(0), pd.read_csv(HERE / "975df7b/visits.csv")
    visits.to_csv("visits.csv", index=False)
    for name, rows in zip("abc", (g for _, g in visits.groupby("hospital")), strict=True):
        rows.drop(columns="hospital").to_csv(f"{name}.csv", index=False)
    words = [["calm", "fine", "rest", "très"], ["pain", "fever", "cough", "très"]]
    texts = [" ".join(rng.choice(words[i % 2] + words[0], 5)) for i in range(80)]
    pd.DataFrame({"note": texts, "ill": np.arange(80) % 2}).to_csv("notes.csv", index=False)
    for i in range(40):
        (folder := Path("pictures", ("dark", "light")[i % 2])).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 150, (8, 8)) + 100 * (i % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{i}.png")


def on_sites(name, intercept, *settings):
    grid = SiteGrid({site: f"{site}.csv" for site in "abc"}, Path(name).resolve(), intercept)
    with contextlib.suppress(Crash):
        grid.deploy().finish(grid.prepare(Path(name, "run"), None, *ROLES, *SMALL, *settings))


def main():
    write_data()
    table = runs.run(Path("table"), *TABLE, "thresholds=true", preset=None)
    runs.run(Path("text"), "data.path=notes.csv", "data.label=ill", "data.text=note", *PLAIN,
             "model.width=0.16", preset=None)  # fmt: skip
    runs.run(Path("images"), "data.path=pictures", *PLAIN, "model.width=0.1", preset=None)
    for name, kind, number in ("training", "Train", 8), ("search", "MaskGradient", 11):
        with contextlib.suppress(Crash):
            stop = on_reply(kind, number, crash)
            runs.run(Path(f"stopped-in-{name}"), *TABLE, preset=None, intercept=stop)
    extended = RunFolder(shutil.copytree(table.path, Path("extended")))
    reopen_to_prune(extended, {"bise.steps": "4"})
    reopen_to_resume(runs.finish(extended), {"rounds": "6"})
    runs.finish(extended)
    on_sites("sites", None, "privacy.secure=true")
    on_sites("private", on_reply("NoisyGradient", 14, crash), *PRIVATE)
    script.extraction().save("pruned.safetensors")

    found = {"loaded": script.load(script.network(), "pruned.safetensors")(script.numbers(4, 6))}
    found = {"loaded": found["loaded"][:, 0].tolist()}
    own = next(Path("sites/a").glob("run-*"))
    for run, rows, stages, clients in (
        ("table", "visits.csv", (None, "global", "pruned", "thresholded"), (None, "north")),
        ("extended/earlier/1", "visits.csv", ("finetuned",), (None, "north")),
        (own, "a.csv", (None, "global"), (None, "a")),
        ("text", "notes.csv", (None,), (None,)),
        ("images", "pictures", (None,), (None,)),
    ):
        for stage in stages:
            for client in clients:
                made = Predictor(run, stage, client).predict(rows)
                key = json.dumps([str(run), rows, stage, client])
                found[key] = made.probabilities[:8, 0].tolist(), list(made.labels[:40])
    Path("expected.json").write_text(json.dumps(found))
    configs = {name: to_yaml(resolve(name, {})) for name in layers.presets()}
    Path("configs.json").write_text(json.dumps({"keys": list(keys_of(Config)), "presets": configs}))

    shutil.rmtree("data", ignore_errors=True)
    unneeded = "ca.key", "server.key", "*.service", "report.html", ".*.lock", "progress.json"
    for pattern in (*unneeded, "*.log"):
        for path in Path().rglob(pattern):
            path.unlink()
    for path in (Path("configs.json"), *Path().rglob("config.yaml"), *Path().rglob("log.jsonl")):
        path.write_text(path.read_text().replace(os.getcwd(), "/FIXTURES"))


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    main()
