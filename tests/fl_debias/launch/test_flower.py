"""The product through real Flower and Ray processes."""

import io
import shutil
import signal
import subprocess
import sys
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
from flwr.cli.build import build_fab_from_disk

from fl_debias.base import storage
from fl_debias.commands.apps import APP
from fl_debias.folders.run import RunFolder
from fl_debias.launch.processes import ProcessTree
from fl_debias.launch.simulation import start_superlink
from tests.support import stranger
from tests.support.commands import Command
from tests.support.runs import QUICK, finish, private_state, same, weights
from tests.test_docs import write_examples

ROOT = Path(__file__).parents[3]


def assert_same_run(folder, finished):
    assert all(
        same(weights(folder, stage), weights(finished, stage))
        for stage in finished.summary()["stages"]
    )
    assert same(private_state(folder), private_state(finished))
    assert folder.summary()["stages"] == finished.summary()["stages"]


def assert_closed_to_strangers(command):
    """The run is frozen meanwhile, so that it cannot end first."""
    (host,) = command.under("fl_debias.launch.host")
    host.suspend()
    try:
        ports, (store,) = command.ports(), command.under("gcs_server --")
        (link,) = (port for port, words in ports.items() if "launch.guard" in words)
        answers = stranger.tries("http", f"127.0.0.1:{link}", "", *stranger.ROUTES)
        assert answers == ["403", "403", "403", "401", "401", "403", "404"]
        (ray,) = (port for port, words in ports.items() if words == " ".join(store.cmdline()))
        token = store.environ()["RAY_AUTH_TOKEN"]
        assert stranger.tries("ray", ray, token) == ["UNAUTHENTICATED", "OK"]
        secret = Path(host.cmdline()[-1]).read_text()
        assert command.under(secret) == command.under(token) == []
    finally:
        host.resume()


def test_two_workers_on_loopback_give_the_inline_weights_and_let_no_stranger_in(finished, tmp_path):
    folder = RunFolder(tmp_path / 'a "quoted" run\'s folder')
    command = Command("run", "demo", *QUICK, "workers=2", "analysis=true", "--out", folder.path)
    command.wait_for(folder.rounds_done)
    addresses = {
        address.ip
        for process in command.descendants
        if process.is_running()
        for connection in process.net_connections()
        for address in filter(None, (connection.laddr, connection.raddr))
    }
    assert_closed_to_strangers(command)
    output = command.finish()
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert_same_run(folder, finished)
    assert folder.result("analysis")["points"]
    assert folder.result("analysis") == finished.result("analysis")
    assert "fine-tuned" in output
    assert command.survivors() == []
    assert list(command.home.iterdir()) == []


def test_one_worker_gives_them_too_across_ctrl_c_a_kill_and_an_unknown_flower(finished, tmp_path):
    folder = RunFolder(tmp_path / "run")
    interrupted = Command("run", "demo", *QUICK, "workers=1", "--out", folder.path)
    interrupted.wait_for(folder.rounds_done)
    interrupted.process.send_signal(signal.SIGINT)
    interrupted.finish(status=130)
    assert interrupted.survivors() == []
    assert folder.summary()["status"] == "interrupted"

    killed = Command("resume", folder.path)
    killed.wait_for((folder.checkpoints / "search").exists)
    killed.process.kill()
    killed.finish(status=-signal.SIGKILL)
    psutil.wait_procs(killed.descendants, timeout=30)  # the reaper acts once the launcher is gone
    assert killed.survivors() == []
    assert folder.summary()["status"] == "interrupted"

    unknown = (
        "from fl_debias.launch import internals; internals.version = lambda package: '9.0'\n"
        "from fl_debias.cli import main; main()"
    )
    Command("resume", folder.path, entry=("-c", unknown)).finish()
    assert "Starting Flower SuperExec" in folder.log_file.read_text()
    assert_same_run(folder, finished)


def test_a_users_own_code_runs_and_a_failure_has_a_true_status(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    own_algorithm, own_model = write_examples(tmp_path)
    cases = "seed=1", " ".join(own_algorithm + own_model), "train.lr=1e12 train.clip=null"
    small = "rounds=2", "clients=2", "workers=1", "bise.enabled=false", "analysis=false"
    output = Command(
        "compare", "demo", *small, *(f"--case={case}" for case in cases), "--out", "grid"
    ).finish(status=1)
    assert "1 of 3 runs failed" in output
    assert "loss diverged" in output
    (folder,) = map(RunFolder, tmp_path.glob("grid/algorithm*/seed-0"))
    twin = finish(RunFolder.create(tmp_path / "twin", folder.config()))
    assert same(weights(folder), weights(twin))
    logs = [path.read_text() for path in tmp_path.glob("grid/*/*/flower.log")]
    assert [log.count("warm-up: 1 of 1") for log in logs].count(1) >= 2
    assert sum("Starting Flower SuperLink" in log for log in logs) == 1


def test_plain_flwr_run_uses_the_nodes_present_and_refuses_to_wait_for_more(tmp_path):
    settings = " ".join(word for word in QUICK if not word.startswith("clients"))
    with ProcessTree(tmp_path / "log") as tree:
        start_superlink(tree)
        for extra in ("", "clients=3"):
            tree.start(
                ["flwr", "run", str(ROOT), "--stream", "-c", f"settings='{settings} {extra}'"]
            ).wait(300)
    (folder,) = map(RunFolder, tmp_path.glob("runs/*"))
    assert (folder.summary()["status"], folder.config().clients) == ("completed", 2)
    assert "needs 3 clients, but the federation has 2" in tree.log.read_text()


def test_the_bundle_holds_all_the_code_and_no_results(tmp_path):
    for name in APP.packages:
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    code = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "results").mkdir()
    (tmp_path / "results" / "summary.json").write_text("{}")
    bundled = set(zipfile.ZipFile(io.BytesIO(build_fab_from_disk(tmp_path))).namelist())
    assert bundled - {"pyproject.toml", ".info/CONTENT"} == code


def test_what_flower_the_help_and_the_head_start_import_does_not_load_torch():
    ours = "cli", "commands.apps", "config.layers", "launch.runtime", "launch.tuning"
    modules = ["bise_pruning", "strategies", "clients.app", *(f"fl_debias.{m}" for m in ours)]
    script = f"import sys, {', '.join(modules)}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.slow
def test_kill_9_of_every_process_in_each_phase_changes_nothing(finished, tmp_path):
    folder = RunFolder(tmp_path / "run")

    def is_in(phase):
        with suppress(storage.UnreadableFile):
            now = storage.read_json(folder.progress_file)
            return now["phase"] == phase and (now["done"] or phase == "warm-up")
        return False

    words = ("run", "demo", *QUICK, "--out", folder.path)
    for phase in ("warm-up", "train", "search", "finetuned"):
        command = Command(*words)
        command.wait_for(partial(is_in, phase))
        command.signal_all(signal.SIGKILL)
        command.finish(status=-signal.SIGKILL)
        assert storage.read_json(folder.progress_file)["phase"] == phase
        words = ("resume", folder.path)
    Command(*words).finish()
    assert_same_run(folder, finished)
