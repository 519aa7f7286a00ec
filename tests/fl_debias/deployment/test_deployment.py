"""Real SuperLink, nginx and SuperNode processes, over TLS."""

import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from flwr.app import Error, Message

from fl_debias import load_model
from fl_debias.commands.apps import APP
from fl_debias.commands.runs import reopen_to_prune
from fl_debias.deployment.templates import node_config
from fl_debias.folders.run import RunFolder
from fl_debias.launch.environment import flower_environment
from tests.support.commands import Command
from tests.support.deployment import SITES, Deployment
from tests.support.grid import (
    clients_of,
    kind_of,
    order_of,
)
from tests.support.runs import QUICK, TRAINING_ONLY, finish, private_state, run, same, weights

pytestmark = pytest.mark.skipif(
    not (shutil.which("nginx") or Path("/usr/sbin/nginx").exists()), reason="needs nginx"
)
BRIEF = (*QUICK, "rounds=2", "bise.steps=2", "bise.probe_epochs=0", "bise.finetune.rounds=1")
STATUSES = """
import http.client, ssl, sys
address, authority, *paths = sys.argv[1:]
context = ssl.create_default_context(cafile=authority)
for path in paths:
    connection = http.client.HTTPSConnection(address, context=context)
    connection.request("POST", path, b"", {"Content-Type": "application/protobuf"})
    print(connection.getresponse().status)
"""


def assert_equals_simulation(deployment, folder, simulated):
    for stage in simulated.summary()["stages"]:
        assert same(weights(folder, stage), weights(simulated, stage))
    assert folder.summary()["stages"] == simulated.summary()["stages"]
    for site in SITES:
        own = deployment.copy_at(site, folder)
        assert same(private_state(own, site), private_state(simulated, site))


def assert_the_sites_port_takes_no_run(deployment, tmp_path):
    authority, from_a_site = deployment.folder("0") / "ca.crt", deployment.network.on("0")
    environment = flower_environment(tmp_path / "outsider")
    Path(environment["FLWR_HOME"]).mkdir()
    Path(environment["FLWR_HOME"], "config.toml").write_text(
        f'[superlink]\ndefault = "public"\n[superlink.public]\naddress = "{deployment.address}"\n'
        f'root-certificates = "{authority}"\n'
    )
    submitted = subprocess.run(
        [*from_a_site, "flwr", "run", APP.lay_out(tmp_path / "app")],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert submitted.returncode != 0
    assert "403" in submitted.stdout + submitted.stderr

    paths = (
        "/v1/control/start-run",
        "/v1/runtime/acquire-task",
        "/v1/fleet/register-node",
        "/v1/fleet/../control/start-run",
        "/v1/fleet/%2e%2e/control/start-run",
        "/v1/control/start-run/../../fleet/pull-messages",  # arrives as the fleet route, unsigned
    )
    script = [sys.executable, "-c", STATUSES, deployment.address, authority, *paths]
    assert subprocess.check_output([*from_a_site, *script], text=True).split() == [
        *["403"] * 5,
        "401",
    ]


def test_three_private_sites_train_and_prune_as_a_simulation_and_strangers_are_refused(tmp_path):
    with Deployment("demo", *BRIEF, "privacy.secure=true", private=True) as deployment:
        command, folder = deployment.run("run")
        simulated = run(tmp_path / "simulated", *BRIEF, "privacy.secure=true")
        command.wait_for(folder.rounds_done)

        stranger = shutil.copytree(deployment.folder("0"), tmp_path / "stranger")
        (stranger / "node.key").unlink()
        (stranger / "node.toml").write_text(node_config("0"))
        Command("keygen", stranger).finish()
        refused = deployment.command("serve", stranger, on="0")
        refused.wait_for(lambda: "Trying again" in refused.output())
        refused.stop()
        assert "activate" in refused.output()
        assert "SuperNode ID" not in refused.output()
        assert_the_sites_port_takes_no_run(deployment, tmp_path)

        assert "fine-tuned" in command.finish()
        assert_equals_simulation(deployment, folder, simulated)
        assert not folder.clients.exists()
        assert '"masked": true' in (deployment.folder("2") / "state/log.jsonl").read_text()
    assert [command.survivors() for command in deployment.commands if command.survivors()] == []

    inputs = torch.randn(5, 3, 8, 8)
    offline = load_model(deployment.copy_at("1", folder).path, client="1")
    assert torch.equal(offline(inputs), load_model(simulated.path, client="1")(inputs))


def rounds_heard(folder):
    return [r["clients"] for r in folder.metrics() if r["phase"] == "train" and "clients" in r]


@pytest.mark.slow
def test_a_restarted_coordinator_resumes_and_then_prunes_on_the_same_sites(tmp_path):
    settings = (*BRIEF, "rounds=5")
    with Deployment("demo", *settings) as deployment:
        command, folder = deployment.run("run")
        simulated = run(tmp_path / "simulated", *settings)
        command.wait_for(lambda: folder.rounds_done() >= 2)
        service = deployment.services["coordinator"]
        service.wait_for(lambda: True)
        next(p for p in service.descendants if "flower-superlink" in p.cmdline()[1]).kill()
        assert "fl-debias resume" in command.finish(status=1)
        assert folder.rounds_done() < 5

        interrupted = deployment.command("resume", "run")
        interrupted.wait_for((folder.checkpoints / "search").exists)
        interrupted.process.send_signal(signal.SIGINT)
        interrupted.finish(status=130)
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
def test_a_run_outlives_a_killed_site_and_a_cut_cable(tmp_path):
    rounds = "rounds=150"  # they must outlast the minute for which Flower refuses a killed site
    with Deployment("demo", *TRAINING_ONLY) as deployment:
        command, folder = deployment.run("run", rounds, "timeout=20")
        command.wait_for(lambda: folder.rounds_done() >= 2)
        deployment.services["1"].signal_all(signal.SIGKILL)
        deployment.serve("1")
        command.wait_for(lambda: rounds_heard(folder)[-2:] == [2, 3])

        def cut(is_cut):
            if deployment.network.is_real:
                deployment.network.plug("2", not is_cut)
            else:
                deployment.services["2"].signal_all(signal.SIGSTOP if is_cut else signal.SIGCONT)

        time.sleep(1)
        cut(True)
        command.wait_for(lambda: rounds_heard(folder)[-1] == 2)
        cut(False)
        output = command.finish()
        assert "Client '1' was left out" in output
        assert "Client '2' was left out" in output
        assert rounds_heard(folder)[-1] == 3
        assert folder.undelivered() == {}

    # Only a PRBM that survived can give the weights of a simulation that misses the same rounds.
    missed, absent = iter("12"), {}
    for round_, heard in enumerate(rounds_heard(folder), 1):
        if heard == 2:
            absent[round_] = absent.get(round_ - 1) or next(missed)
    twin = run(
        tmp_path / "twin",
        *TRAINING_ONLY,
        rounds,
        "quorum=0.5",
        intercept=missing(absent),
    )
    assert_equals_simulation(deployment, folder, twin)


def missing(absent):
    def intercept(message, reply):
        is_round = kind_of(message) == "Train"
        if is_round and absent.get(order_of(message).fields["round"]) in clients_of(message):
            return Message(Error(0, "away"), reply_to=message)
        return reply

    return intercept
