"""Real SuperLink, nginx and site processes, over TLS. The tests share one deployment."""

import json
import os
import shutil
import signal
import time
from contextlib import chdir, suppress
from pathlib import Path

import psutil
import pytest
import torch

from fl_debias import load_model
from fl_debias.commands.partition import write_partition
from fl_debias.commands.runs import reopen_to_prune
from fl_debias.config.layers import read_overrides
from fl_debias.config.resolve import resolve
from fl_debias.deployment.generate import make_site_key
from fl_debias.folders.approvals import Approvals
from fl_debias.folders.deployment import SiteFolder
from fl_debias.folders.run import RunFolder
from fl_debias.launch import state
from fl_debias.launch.bundle import installed_version
from tests.support import stranger
from tests.support.deployment import SITES, Deployment
from tests.support.marked import MARK, as_images, as_table, as_texts, marks, write_marked
from tests.support.runs import QUICK, finish, private_state, run, same, weights

pytestmark = pytest.mark.skipif(
    not (shutil.which("nginx") or Path("/usr/sbin/nginx").exists()), reason="needs nginx"
)
BRIEF = (
    *(*QUICK, "clients=4", "rounds=4"),
    *("bise.steps=2", "bise.probe_epochs=0", "bise.finetune.rounds=1"),
)
REHEARSAL = "parts/experiment.yaml"


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with chdir(root := tmp_path_factory.mktemp("deployment")), Deployment(root) as own:
        yield own
    assert [command.survivors() for command in own.commands if command.survivors()] == []


def partitioned(*settings):
    return write_partition(resolve("demo", read_overrides([*BRIEF, *settings])), Path("parts"))


def assert_equals_simulation(deployment, folder, simulated):
    for stage in simulated.summary()["stages"]:
        assert same(weights(folder, stage), weights(simulated, stage))
    assert folder.summary()["stages"] == simulated.summary()["stages"]
    for site in SITES:
        own = deployment.copy_at(site, folder)
        assert same(private_state(own, site), private_state(simulated, site))


def test_a_run_is_held_for_approval_ends_with_its_command_and_equals_its_simulation(deployment):
    deployment.give(partitioned(), ("2", "approve = false", "approve = true"))
    command, folder = deployment.run("run", REHEARSAL, "quorum=1")
    simulated = run(Path("simulated"), *BRIEF, "privacy.secure=true")
    command.wait_for(lambda: "The operator of '2' has yet to approve" in command.output())
    assert state.describe(folder.path)[0].startswith("running: approval")
    (code,) = (approvals := Approvals(deployment.folder("2") / "state")).waiting()
    approvals.approve(code)

    command.wait_for(folder.rounds_done)
    command.process.kill()
    assert psutil.wait_procs(command.descendants, timeout=60)[1] == [] or not command.survivors()
    assert not state.is_going(folder.path)
    assert folder.summary()["status"] == "interrupted"

    assert "fine-tuned" in deployment.command("resume", "run").finish()
    assert folder.config().privacy.secure
    assert_equals_simulation(deployment, folder, simulated)
    assert not folder.clients.exists()
    inputs = torch.randn(5, 3, 8, 8)
    offline = load_model(deployment.copy_at("1", folder).path, client="1")
    assert torch.equal(offline(inputs), load_model(simulated.path, client="1")(inputs))


def test_status_names_the_sites_and_nobody_else_gets_in(deployment):
    impostor = SiteFolder(Path(shutil.copytree(deployment.root / "federation/sites/0", "impostor")))
    impostor.write_peers(impostor.peers() | {"0": make_site_key(impostor)})
    (impostor.path / "data").mkdir()
    refused = deployment.command("serve", impostor.path, on="0")
    refused.wait_for(lambda: "Trying again" in refused.output())
    refused.stop()
    assert "Connected" not in refused.output()

    for service in map(deployment.services.get, SITES):
        service.wait_for(lambda own=service: "Connected" in own.output())
        assert service.ports() == {}
    told = deployment.command("status", coordinator := deployment.folder("coordinator")).finish()
    rows = [line.split() for line in told.splitlines()]
    assert all([site, "connected", installed_version()] in rows for site in SITES)

    authority, network = impostor.authority, deployment.network
    control = f"127.0.0.1:{network.other_port}", authority, *stranger.ROUTES
    here = stranger.tries("http", *control, prefix=network.on("coordinator"))
    assert here == ["403", "403", "403", "401", "401", "401", "404"]
    routes = *stranger.ROUTES[:4], "/v1/fleet/register-node", "/v1/fleet/%2e%2e/control/start-run"
    assert stranger.tries(
        "http", deployment.address, authority, *routes, prefix=network.on("0")
    ) == [*["403"] * 6]
    if os.geteuid() == 0:
        deployment.folder("0").chmod(0o755)
        private = coordinator, deployment.folder("0") / "state", deployment.folder("0") / "ca.crt"
        assert stranger.tries("read", *private) == ["closed", "closed", "open"]


@pytest.mark.parametrize(
    "form",
    [as_table, *(pytest.param(own, marks=pytest.mark.slow) for own in (as_texts, as_images))],
)
def test_by_default_no_value_that_points_to_a_person_leaves_a_site(deployment, form):
    data, settings = write_marked(form)
    deployment.give(data)
    command, folder = deployment.run("run", *settings)
    command.finish()

    services = {host: own.log for host, own in deployment.services.items()}
    assert marks(folder.path, command.log, deployment.root / "federation") == set()
    assert marks(services["coordinator"]) == set()
    for site in SITES:
        assert marks(deployment.folder(site), services[site]) == {site}
        logged = list(SiteFolder(deployment.folder(site)).node().logged())
        assert MARK not in json.dumps(logged).lower()  # it holds all that is not masked
        numbers = [own["sent"] for own in logged if isinstance(own.get("sent"), dict)]
        assert {own["masked"] for own in numbers} == {True}


def rounds_heard(folder):
    return [r["clients"] for r in folder.metrics() if r["phase"] == "train" and "clients" in r]


def test_a_secure_run_outlives_a_killed_worker_and_a_killed_coordinator_says_how_to_go_on(
    deployment,
):
    deployment.give(partitioned("rounds=1000"))
    command, folder = deployment.run("run", REHEARSAL)
    command.wait_for(folder.rounds_done)

    def has_dropped_out():
        for worker in deployment.workers("1"):
            with suppress(psutil.Error):
                worker.kill()
        return 3 in rounds_heard(folder)

    command.wait_for(has_dropped_out)
    command.wait_for(lambda: rounds_heard(folder)[-1] == 4)
    assert "left out '1': its worker process was killed" in command.output()

    deployment.services["coordinator"].signal_all(signal.SIGKILL)
    told = command.finish(status=1)
    assert f"The coordinator stopped. Start it with `fl-debias serve {deployment.root}" in told
    assert "fl-debias resume" in told
    assert folder.summary()["status"] == "failed"
    deployment.serve("coordinator")


@pytest.mark.slow
def test_a_stopped_run_resumes_and_then_prunes_on_the_same_sites(deployment):
    deployment.give(partitioned())
    command, folder = deployment.run("run", REHEARSAL, "quorum=1")
    simulated = run(Path("simulated"), *BRIEF, "privacy.secure=true")
    command.wait_for(folder.rounds_done)
    assert "It has stopped" in deployment.command("stop", "run").finish()
    command.finish(status=130)
    deployment.command("resume", "run").finish()
    assert_equals_simulation(deployment, folder, simulated)

    deployment.command("prune", "run", "bise.steps=3").finish()
    reopen_to_prune(simulated, {"bise.steps": 3})
    assert_equals_simulation(deployment, folder, finish(simulated))
    own = deployment.copy_at("0", folder)
    assert same(weights(own, "pruned"), weights(folder, "pruned"))
    earlier = (RunFolder(each.path / "earlier" / "1") for each in (own, folder))
    assert same(*(weights(each, "finetuned") for each in earlier))


@pytest.mark.slow
def test_a_secure_run_outlives_a_killed_site_and_a_cut_cable(deployment):
    deployment.give(partitioned("rounds=1000"))
    command, folder = deployment.run("run", REHEARSAL, "timeout=20")
    command.wait_for(lambda: folder.rounds_done() >= 2)
    deployment.services["1"].signal_all(signal.SIGKILL)
    deployment.serve("1")
    command.wait_for(lambda: rounds_heard(folder)[-2:] == [3, 4])

    def cut(is_cut):
        if deployment.network.is_real:
            deployment.network.plug("2", not is_cut)
        else:
            deployment.services["2"].signal_all(signal.SIGSTOP if is_cut else signal.SIGCONT)

    time.sleep(1)
    cut(True)
    command.wait_for(lambda: rounds_heard(folder)[-1] == 3)
    cut(False)
    command.wait_for(lambda: rounds_heard(folder)[-1] == 4)
    command.stop()
    assert set(folder.absences()) == {"1", "2"}
