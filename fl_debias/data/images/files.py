"""What each file holds, found by decoding every one of them once."""

import contextlib
import hashlib
import json
import os
import stat
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.data.copies import private_copies_in
from fl_debias.data.images import medical, ordinary
from fl_debias.data.images.scan import NoImage, Scan, extremes

SUFFIXES = (*ordinary.SUFFIXES, *medical.DICOM_SUFFIXES, *medical.NIFTI_SUFFIXES)
T, R = TypeVar("T"), TypeVar("R")


class Facts(NamedTuple):
    problem: str = ""
    is_image: bool = True
    digest: str = ""  # of the file
    looks: str = ""  # of its pixels, which a copy shares whatever its tags
    side: int = 0
    slices: int = 0
    low: float = 0
    high: float = 0
    is_deep: bool = False
    is_tagged: bool = True  # the file says what is black and white
    header: dict[str, str] = {}


def is_image(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) or medical.is_dicom(path)


def read_file(path: Path, side: int) -> tuple[Scan, int]:
    """With its longer side."""
    if (name := path.name.lower()).endswith(medical.NIFTI_SUFFIXES):
        scan = medical.read_nifti(path)
        return scan, max(scan.values.shape[:3])
    if not name.endswith(ordinary.SUFFIXES) and medical.is_dicom(path):
        scan = medical.read_dicom(path)
        return scan, max(scan.values.shape[1:3])
    return ordinary.read_ordinary(path, side)


def survey(paths: Sequence[Path], cache: Path | None) -> list[Facts]:
    """Kept in `cache` for as long as no file is touched."""
    stamps = hashlib.sha256(os.fsencode("\n".join(map(_stamp, paths)))).hexdigest()[:32]
    kept = None
    with contextlib.suppress(OSError, UserError, ValueError):
        if cache:
            kept = private_copies_in(cache) / f"{stamps}.json"
            return [Facts(*fields) for fields in json.loads(kept.read_bytes())]
    distinct = list(dict.fromkeys(paths))
    found = dict(zip(distinct, in_parallel(_facts, distinct), strict=True))
    facts = [found[path] for path in paths]
    # A file may become readable without being touched, once a decoder is installed.
    if kept and not any(one.problem and one.is_image for one in facts):
        with contextlib.suppress(OSError, UserError):
            storage.write_bytes(kept, json.dumps(facts).encode(), private=True, durable=False)
    return facts


def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """In order, with few results waiting. The decoders' remarks on odd files are not shown."""
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for start in range(0, len(items), 256):
            with warnings.catch_warnings(action="ignore"):
                results = list(pool.map(function, items[start : start + 256]))
            yield from results


def _stamp(path: Path) -> str:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return str(path)
    return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _facts(path: Path) -> Facts:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            return Facts("the cell is empty, or names a folder without images")
        scan, side = read_file(path, 32)
        low, high = extremes([scan])
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except UserError:  # a package is missing, which is no fault of this file
        raise
    except Exception as error:  # each decoder has errors of its own
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        cause = cause.replace(f" {str(path)!r}", "")[:300] or repr(error)
        return Facts(cause, not isinstance(error, NoImage))
    looks = hashlib.sha256(scan.values.tobytes()).hexdigest()[:32]
    slices = min(scan.values.shape[:3]) if scan.origin is None else 1
    header = scan.header | ({} if scan.origin is None else {"origin": str(scan.origin)})
    is_tagged = scan.shown is not None
    return Facts("", True, digest, looks, side, slices, low, high, scan.is_deep, is_tagged, header)
