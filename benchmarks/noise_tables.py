"""How often the verdict claims a change, on small tables whose bias column is pure noise.

python benchmarks/noise_tables.py [TABLES]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import fl_debias

SETTINGS = {"data.bias": "coin", "data.client": "site", "analysis": False, "bise.baselines": []}


def table(seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    rows = rng.integers(200, 1000)
    label = rng.random(rows) < rng.uniform(0.3, 0.7)
    features = rng.normal(label[:, None] * rng.uniform(0, 1, 6), size=(rows, 6))
    return pd.DataFrame(features, columns=list("abcdef")).assign(
        label=label.astype(int),
        coin=rng.choice(["heads", "tails"], rows),
        site=rng.choice(["north", "east", "south"], rows),
    )


def claims(seed: int, out: Path) -> list[str]:
    settings = SETTINGS | {"seed": seed}
    summary = fl_debias.run(data=table(seed), settings=settings, out=out, progress=False).summary
    changes = summary["stages"][summary["chosen"]].get("changes", [])
    return [
        f"{c['measure']} {c['finding']}" for c in changes if c["finding"] in ("better", "worse")
    ]


if __name__ == "__main__":
    count, claimed = int(sys.argv[1]) if sys.argv[1:] else 40, 0
    with tempfile.TemporaryDirectory() as temporary:
        for seed in range(count):
            found = claims(seed, Path(temporary, str(seed)))
            claimed += bool(found)
            print(f"table {seed}:", ", ".join(found) or "no claim", flush=True)
    print(f"{claimed} of {count} verdicts claim a change")
