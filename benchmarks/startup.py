"""How long the demo takes, and how late its first round is beside an empty Flower app's.

python benchmarks/startup.py [FILE.yaml]
"""

import sys
import tempfile
import time
from pathlib import Path

from product import echo, run

from fl_debias.folders.run import RunFolder
from fl_debias.launch.resources import Resources


def main(scratch: Path, experiment: str) -> None:
    for engine in ("inline", "flower"):
        started, first = time.time(), list[float]()

        def note(folder: RunFolder, first: list[float] = first) -> bool:
            if not first and (folder.checkpoints / "warm-up").exists():  # round 1 comes next
                first.append(time.time())
            return False

        outcome = run(scratch / engine, experiment, f"engine={engine}", "analysis=true", until=note)
        step = outcome.median("seconds", "search")
        print(
            f"{engine}: {outcome.seconds:.1f} s, round 1 after {first[0] - started:.1f} s, "
            f"{1000 * step:.0f} ms a search step",
            flush=True,
        )
    started = time.time()
    answered = echo(outcome, Resources.plan(outcome.folder.config()))["first_reply"]
    print(f"an empty Flower app: its first replies after {answered - started:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), str(Path(sys.argv[1]).resolve()) if sys.argv[1:] else "demo")
