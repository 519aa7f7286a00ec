"""How often a table of noise is usable or has a suspect, and a planted shortcut is ranked first.

python benchmarks/suspects.py [TABLES]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import fl_debias


def table(seed: int, is_planted: bool) -> pd.DataFrame:
    """Ten columns. In a planted table three carry some signal, and `scanner` carries more."""
    rng = np.random.default_rng([seed, is_planted])
    rows = rng.integers(400, 1200)
    label = rng.random(rows) < rng.uniform(0.2, 0.8)
    frame = pd.DataFrame(rng.normal(size=(rows, 9)), columns=list("abcdefghi"))
    frame[["a", "b", "c"]] += is_planted * label[:, None] * rng.uniform(0.3, 0.9, 3)
    follows = rng.random(rows) < is_planted * rng.uniform(0.6, 0.9)
    scanner = np.where(follows, label, rng.random(rows) < 0.5)
    return frame.assign(scanner=np.where(scanner, "new", "old"), label=label.astype(int))


if __name__ == "__main__":
    count, usable, suspected, first = int(sys.argv[1]) if sys.argv[1:] else 40, 0, 0, 0
    with tempfile.TemporaryDirectory() as temporary:
        for seed in range(count):
            noise, planted = (
                fl_debias.run(
                    data=table(seed, is_planted),
                    settings={"seed": seed, "analysis": False, "evaluate_every": 20},
                    out=Path(temporary, f"{seed}-{is_planted}"),
                    progress=False,
                ).summary
                for is_planted in (False, True)
            )
            usable, suspected = usable + noise["usable"], suspected + bool(noise["suspects"])
            first += [own["attribute"] for own in planted["suspects"][:1]] == ["scanner"]
            print(
                f"of {seed + 1}: {usable} usable, {suspected} suspected, {first} first", flush=True
            )
