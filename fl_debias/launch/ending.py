"""Marks a run that has ended unfinished, also after kill -9 and on a full disk.

As a script it waits for standard input to close, which is the one sign of its command's death. It
starts with every run, and so imports next to nothing.
"""

import json
import os
import sys
from pathlib import Path

UNFINISHED = ("starting", "running")
KILLED = "Its command was killed."


def mark(summary_file: Path, status: str, error: str | None) -> None:
    """Unless the run has its own last word."""
    summary = json.loads(summary_file.read_bytes())
    if summary["status"] not in UNFINISHED:
        return
    summary |= {"status": status, "error": error}
    partial = summary_file.with_name(f".summary.{os.urandom(4).hex()}.partial")
    try:
        partial.write_text(f"{json.dumps(summary, indent=1)}\n")
        partial.replace(summary_file)
    except OSError:  # without indents it fits into the blocks that the file has
        partial.unlink(missing_ok=True)
        with summary_file.open("r+") as file:
            file.write(json.dumps(summary, separators=(",", ":")))
            file.truncate()


def _outlive(folder: Path) -> None:
    if os.read(sys.stdin.fileno(), 1):  # the command has ended in good order
        return
    from filelock import FileLock

    # A server may take a moment to follow its command, and a new command may have begun.
    with FileLock(folder / ".server.lock", 30), FileLock(folder / ".launcher.lock", 0.2):
        mark(folder / "summary.json", "interrupted", KILLED)


if __name__ == "__main__":
    _outlive(Path(sys.argv[1]))
