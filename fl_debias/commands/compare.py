"""Run a grid of settings times seeds. Each cell is an ordinary run folder, so a grid resumes."""

import itertools
import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from fl_debias.base import storage
from fl_debias.base.errors import RunError, UserError
from fl_debias.commands import runs
from fl_debias.config.code import named_code
from fl_debias.config.layers import Flat, read_overrides
from fl_debias.config.model import OPERATIONAL, Config
from fl_debias.config.resolve import UnusedSetting, resolve, to_flat
from fl_debias.folders.run import Lent, RunFolder

MAX_CELLS = 2000


@dataclass(frozen=True)
class Cell:
    label: str  # the same for each of its seeds
    config: Config

    def folder(self, grid: Path) -> Path:
        return grid / storage.file_name(self.label) / f"seed-{self.config.seed}"


def plan(
    experiment: str | None, words: Sequence[str], cases: Sequence[str], seeds: str | None
) -> list[Cell]:
    """KEY=A,B is an axis, and so are the cases together. Brackets keep a list whole: KEY=[A,B].

    A setting is left out of the cells where it has no effect, and refused if that is all of them.
    """
    axes = {key: _alternatives(value) for key, value in read_overrides(words).items()}
    if seeds is not None and "seed" in axes:
        raise UserError("Give the seeds once: --seeds or seed=.")
    seed_values = _alternatives(seeds) if seeds else axes.pop("seed", [None])
    extras = [read_overrides(shlex.split(case)) for case in cases] or [{}]
    if math.prod(map(len, axes.values())) * len(extras) * len(seed_values) > MAX_CELLS:
        raise UserError(f"The grid has more cells than the limit of {MAX_CELLS}.")

    cells: list[Cell] = []
    refusals: dict[str, UnusedSetting] = {}
    effective: set[str] = set()
    points = itertools.product(*axes.values())
    for values, extra, seed in itertools.product(points, extras, seed_values):
        given = dict(zip(axes, values, strict=True)) | extra | ({"seed": seed} if seed else {})
        config = _resolve_leniently(experiment, given, refusals)
        effective |= given.keys()
        varied = [key for key in given if key in extra or len(axes.get(key, ())) > 1]
        if all(cell.config != config for cell in cells):
            cells.append(Cell(" ".join(f"{key}={given[key]}" for key in varied) or "base", config))
    for key in refusals.keys() - effective:
        raise refusals[key]
    return cells


def run_grid(cells: Sequence[Cell], out: Path, console: Console) -> dict[str, str]:
    """Run what is not yet done. Returns the cause for each cell that failed."""
    _require_compatible(cells, out)
    storage.write_json(out / "grid.json", {"runs": [str(cell.folder(Path())) for cell in cells]})
    failures = {}
    for number, cell in enumerate(cells, 1):
        title, path = f"{cell.label}, seed {cell.config.seed}", cell.folder(out)
        console.print(f"[{number}/{len(cells)}] {title}")
        try:
            if RunFolder(path).config_file.exists():
                flat = to_flat(cell.config)
                operational = {key: flat[key] for key in OPERATIONAL if key in flat}
                runs.resume(
                    RunFolder.open(path, _lent(cell)),
                    operational | {"rounds": cell.config.rounds},
                    console,
                )
            else:
                runs.start(cell.config, path, console)
        except (RunError, UserError) as error:
            console.print(f"Failed: {error}")
            failures[title] = str(error)
    return failures


def _lent(cell: Cell) -> Lent:
    return Lent(trust=named_code(to_flat(cell.config)).values())


def _alternatives(value: str | None) -> list[str | None]:
    parts = re.findall(r"\[[^\]]*\]|[^,]+", value or "")
    return [read_overrides([f"key={part}"])["key"] for part in parts] or [None]


def _resolve_leniently(
    experiment: str | None, given: Flat, refusals: dict[str, UnusedSetting]
) -> Config:
    while True:
        try:
            return resolve(experiment, given)
        except UnusedSetting as unused:
            if unused.key not in given:
                raise
            refusals[unused.key] = unused
            del given[unused.key]


def _require_compatible(cells: Sequence[Cell], out: Path) -> None:
    if not (out / "grid.json").exists():
        RunFolder.require_vacant(out)
    for cell in cells:
        if (folder := RunFolder.at(cell.folder(out), _lent(cell))).config_file.exists():
            stored = to_flat(folder.config())
            for key, value in to_flat(cell.config).items():
                is_settled_later = key in ("clients", "sites") and not value
                free = key in ("rounds", "train.past_rates", *OPERATIONAL) or is_settled_later
                if not free and stored.get(key) != value:
                    raise UserError(
                        f"{folder.path} was run with {key}={stored.get(key)}. Choose another --out."
                    )
