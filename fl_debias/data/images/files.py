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
ORIGIN = "origin"  # in a header: where a slice lies
T = TypeVar("T")
R = TypeVar("R")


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
    is_named = path.name.lower().endswith(SUFFIXES)
    return is_named or (os.path.isfile(path) and medical.is_dicom(path))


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
    kept = None
    with contextlib.suppress(OSError, UserError, ValueError):
        if cache:
            kept = private_copies_in(cache) / f"{stamps_of(paths)}.json"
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


def stamps_of(paths: Sequence[Path]) -> str:
    return hashlib.sha256(os.fsencode("\n".join(map(_stamp, paths)))).hexdigest()[:32]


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
        facts = facts_of(*read_file(path, 32))
        with path.open("rb") as file:
            return facts._replace(digest=hashlib.file_digest(file, "sha256").hexdigest())
    except UserError:  # a package is missing, which is no fault of this file
        raise
    except Exception as error:  # each decoder has errors of its own
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        cause = cause.replace(f" {str(path)!r}", "")[:300] or repr(error)
        return Facts(cause, not isinstance(error, NoImage))


def facts_of(scan: Scan, side: int) -> Facts:
    values = scan.values.astype("uint8") if scan.values.dtype == bool else scan.values
    # From its darkest value, so that a copy which is stored inverted looks the same.
    lightness = values.max() - values if scan.is_negative else values - values.min()
    looks = hashlib.sha256(lightness.tobytes()).hexdigest()[:32]
    slices = len(scan.values) if scan.steps is None else min(scan.values.shape[:3])
    place = f"{scan.origin} {scan.header.get('InstanceNumber')}"
    header = scan.header | ({} if scan.origin is None else {ORIGIN: place})
    depth = *extremes([scan]), scan.is_deep, scan.shown is not None
    return Facts("", True, "", looks, side, slices, *depth, header)


def of_series(files: Sequence[Path], facts: Sequence[Facts]) -> Facts:
    """Those of the volume that these files form."""
    first = facts[0]
    if len(facts) == 1:
        return first
    problems = [f"{p.name}: {f.problem}" for p, f in zip(files, facts, strict=True) if f.problem]
    if not problems and len(series := {one.header.get(medical.SERIES) for one in facts}) > 1:
        problems = [f"the folder holds {len(series)} series. Give each a folder and a row"]
    elif not problems and len({(one.side, one.slices) for one in facts}) > 1:
        problems = ["its slices differ in size"]
    # DICOM's slices are put in order by their tags, whatever their files are called.
    ordered = sorted(facts, key=lambda one: one.digest) if first.header else facts
    return first._replace(
        problem="; ".join(problems),
        digest=hashlib.sha256("".join(one.digest for one in ordered).encode()).hexdigest(),
        looks=hashlib.sha256("".join(sorted(one.looks for one in facts)).encode()).hexdigest(),
        slices=sum(one.slices for one in facts),
        low=min(one.low for one in facts),
        high=max(one.high for one in facts),
        is_tagged=all(one.is_tagged for one in facts),
    )
