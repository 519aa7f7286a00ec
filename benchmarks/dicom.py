"""DICOM at scale, and against the files that it was made from.

python benchmarks/dicom.py scale             # 500 files, then 5,000: time and memory
python benchmarks/dicom.py xrays xray.csv data.label=covid data.group=patient   # AUC
"""

import csv
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image, ImageOps
from product import run

SIDE = 256


def write(path: Path, shades: np.ndarray, is_inverted: bool, patient: str = "") -> None:
    """12 bits, from shades between 0 and 1."""
    file, stored = pydicom.Dataset(), (shades * 4095).round().astype(np.uint16)
    file.SOPClassUID, file.PatientID = pydicom.uid.SecondaryCaptureImageStorage, patient
    file.set_pixel_data(
        4095 - stored if is_inverted else stored, f"MONOCHROME{2 - is_inverted}", 12
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)


def scale(scratch: Path, *settings: str) -> None:
    rng = np.random.default_rng(0)
    brief = "engine=inline", "rounds=1", "train.epochs=1", "model.width=0.1"
    for count in (500, 5000):
        folder = scratch / str(count)
        for n in range(count):
            shades = rng.random((SIDE, SIDE)) / 2 + n % 2 / 4
            write(folder / "scans" / str(n % 2) / f"IM{n}", shades, n % 3 == 0, f"P{n // 4}")
        where = f"data.path={folder / 'scans'}", f"data.cache={folder / 'cache'}"
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds = run(folder, *where, *brief, *settings).seconds
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu, peak = sum(used[:2]) - sum(before[:2]), used.ru_maxrss / 1024
        print(f"{count:,} files: {seconds:.1f} s, {cpu:.1f} s of CPU, {peak:.0f} MiB at most")


def xrays(scratch: Path, listed: str, *settings: str) -> None:
    """The list's column `image` names the files. Every third becomes MONOCHROME1."""
    source = Path(listed).resolve()
    with source.open(newline="") as file:
        rows = list(csv.DictReader(file))
    for n, row in enumerate(rows):
        with Image.open(source.parent / row["image"]) as image:
            grey = ImageOps.exif_transpose(image).convert("I" if "I" in image.mode else "L")
        white = 65535 if grey.mode == "I" else 255
        write(scratch / f"IM{n}", np.asarray(grey) / white, n % 3 == 0)
        row["image"] = f"IM{n}"
    with (scratch / "list.csv").open("w", newline="") as file:
        csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
    for name, path in (("originals", source), ("DICOM", scratch / "list.csv")):
        (scratch / name).mkdir()
        brief = "engine=inline", "bise.enabled=false"
        summary = run(scratch / name, f"data.path={path}", *brief, *settings).folder.summary()
        print(f"{name}: AUC {summary['stages']['global']['auc']:.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"scale": scale, "xrays": xrays}[sys.argv[1]](Path(folder), *sys.argv[2:])
