"""Show a run's progress: bars on a terminal, and occasional lines anywhere else."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)

from fl_debias.base import storage
from fl_debias.debiasing.stages import STAGES
from fl_debias.folders.run import RunFolder

_PHASES = {
    "sites": "sites connected",
    "features": "features, in %",
    "warm-up": "DBE warm-up",
    "train": "training",
    "identifier": "bias identifier",
    "search": "mask search",
    "balanced": "unbiased head",
    "mend": "mending the cut",
    "analysis": "MDL and t-SNE",
}
_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def progress_display(
    folder: RunFolder, console: Console, first: str
) -> Iterator[Callable[[], None]]:
    """Yields the function that refreshes it. `first` is shown until a phase begins."""
    columns = (
        TextColumn("{task.description:<16}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    bars = Progress(
        *columns,
        console=console,
        disable=not console.is_terminal,
        refresh_per_second=2,
        speed_estimate_period=3600,
    )
    tasks: dict[str, TaskID] = {}
    notes: set[str] = set()
    last_line, causes = time.monotonic(), {c: a["cause"] for c, a in folder.absences().items()}

    def finish_bars() -> None:
        for task in bars.tasks:
            bars.update(task.id, total=task.total or 1, completed=task.total or 1)

    def refresh() -> None:
        nonlocal last_line
        if not folder.progress_file.exists():
            return
        for client, absence in folder.absences().items():
            if causes.get(client) != absence["cause"]:
                causes[client] = absence["cause"]
                console.print(f"{absence['what']} left out '{client}': {absence['cause']}")
        now = storage.read_json(folder.progress_file)
        if (note := now.get("note")) and note not in notes:
            notes.add(note)
            console.print(note)
        phase = "mend" if now["phase"].startswith("mend-") else now["phase"]
        title = _PHASES.get(phase) or (STAGES[phase].title if phase in STAGES else phase)
        is_new = title not in tasks
        if is_new:
            finish_bars()
            tasks[title] = bars.add_task(title, total=now["total"], completed=now["done"])
        bars.update(tasks[title], completed=now["done"])
        if not console.is_terminal and (
            is_new or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES
        ):
            left, last_line = bars.tasks[-1].time_remaining, time.monotonic()
            console.print(
                f"{title}: {now['done']}/{now['total']}" + (f", {left:.0f} s left" if left else "")
            )

    with bars:
        bars.add_task(first, total=None)
        yield refresh
        finish_bars()
