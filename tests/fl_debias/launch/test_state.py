"""No run says "running" for good, and what was copied from the data can be removed."""

import multiprocessing
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

from fl_debias.base import storage
from fl_debias.base.console import plain_console
from fl_debias.base.errors import RunError, UserError
from fl_debias.commands.copies import find_copies
from fl_debias.config.resolve import resolve
from fl_debias.data.copies import private_copies_in
from fl_debias.deployment.generate import deploy
from fl_debias.folders.run import RunFolder
from fl_debias.launch import state
from fl_debias.launch.watch import watching


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def folder():
    return RunFolder.create(Path("run"), resolve("demo", {}))


@pytest.fixture
def command(folder):
    """A process that holds the run as a command does."""

    def hold():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with (
            suppress(KeyboardInterrupt),
            folder.lock("launcher"),
            watching(folder, plain_console()),
        ):
            storage.write_json(folder.progress_file, {"phase": "train", "done": 3, "total": 20})
            folder.set_status("running")
            time.sleep(120)

    (process := multiprocessing.get_context("fork").Process(target=hold)).start()
    until(lambda: folder.summary()["status"] == "running")
    yield process
    process.kill()
    process.join()


def test_after_kill_9_the_summary_says_interrupted(folder, command):
    assert state.describe(folder.path)[0] == "running: train, 3 of 20"
    command.kill()
    until(lambda: folder.summary()["status"] == "interrupted")
    assert "killed" in folder.summary()["error"]


def test_stop_ends_a_command_in_good_order(folder, command):
    assert state.stop(folder.path).splitlines()[:2] == ["It has stopped.", "interrupted"]
    command.join()
    assert command.exitcode == 0


def test_after_a_power_cut_status_tells_the_truth_and_stop_records_it(folder):
    folder.set_status("running")
    assert state.describe(folder.path)[0].startswith("interrupted")
    assert "It was not running" in state.stop(folder.path)
    assert folder.summary()["status"] == "interrupted"
    folder.set_status("completed")
    state.stop(folder.path)
    assert folder.summary()["status"] == "completed"
    with pytest.raises(UserError, match="is not a run's"):
        state.stop(Path("."))


def test_a_run_that_fills_its_disk_is_marked_as_failed():
    (disk := Path("disk").resolve()).mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "none", disk]).returncode:
        pytest.skip("cannot mount a small disk")
    try:
        folder = RunFolder.create(disk / "run", resolve("demo", {}))

        def fill():
            with suppress(OSError):
                (disk / "other").write_bytes(os.urandom(1 << 20))
            folder.set_status("running")

        with pytest.raises(RunError, match="No space"), watching(folder, plain_console()):
            fill()
        assert folder.summary()["status"] == "failed"
        assert "No space" in folder.summary()["error"]
    finally:
        subprocess.run(["umount", disk], check=True)


@pytest.mark.parametrize("where", ["data", "run", "federation/sites/a"])
def test_copies_are_found_and_removed_and_nothing_else_is(folder, where):
    site = deploy("localhost", ["a"], Path("federation"))["a"]
    cache = site.node().cache if "sites" in where else Path("data")
    for name in ("images.npy", "features.sqlite"):
        (private_copies_in(cache) / name).write_bytes(bytes(600_000))
    (cache / "download.gz").touch()
    assert "2 files, 1.2 MB" in find_copies(Path(where), remove=False)
    assert "Removed" in find_copies(Path(where), remove=True)
    assert [path.name for path in cache.iterdir()] == ["download.gz"]
    assert "There are no" in find_copies(Path(where), remove=True)
