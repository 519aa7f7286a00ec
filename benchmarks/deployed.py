"""What a round costs on real sites beyond its training, with everything on loopback.

python benchmarks/deployed.py [SITES]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from product import run

from fl_debias.commands.partition import write_partition
from fl_debias.config.resolve import resolve
from fl_debias.deployment.generate import deploy
from fl_debias.launch.superlink import free_port


def main(scratch: Path, count: int) -> None:
    parts = write_partition(resolve("demo", {"clients": count}), scratch / "parts")
    sites = deploy(f"127.0.0.1:{free_port()}", list(parts), scratch / "federation", free_port())
    for name, site in sites.items():
        parts[name].rename(site.path / "data")
    coordinator = scratch / "federation" / "coordinator"
    services = [
        subprocess.Popen(
            [sys.executable, "-m", "fl_debias", "serve", folder],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        for folder in (coordinator, *(site.path for site in sites.values()))
    ]
    try:
        settings = (
            f"coordinator={coordinator}",
            "privacy.secure=true",
            "rounds=10",
            "bise.enabled=false",
        )
        outcome = run(scratch, "parts/experiment.yaml", *settings)
    finally:
        for service in services:
            service.terminate()
            service.wait()
    work = (outcome.median("training_seconds") + outcome.median("evaluation_seconds")) / count
    whole, size = outcome.median("seconds"), outcome.median("bytes") / count / 2e6
    print(f"{count} sites, {size:.1f} MB each way: {whole:.2f} s, {whole - work:.2f} s overhead")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), int(sys.argv[1]) if sys.argv[1:] else 3)
