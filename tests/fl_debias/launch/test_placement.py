"""Clients on GPUs and on the nodes of a Ray cluster."""

import time
from pathlib import Path

import pytest
import ray
import torch
from flwr.proto.federation_config_pb2 import SimulationConfig
from flwr.simulation.ray_transport.ray_actor import pool_size_from_resources

from clients import handlers
from fl_debias.base.errors import RunError
from fl_debias.config.layers import read_overrides
from fl_debias.config.resolve import resolve
from fl_debias.folders.run import RunFolder
from fl_debias.launch.memory import CONTEXT_BYTES, client_bytes
from fl_debias.launch.processes import ProcessTree
from fl_debias.launch.resources import Machine, Resources
from fl_debias.preflight import survey
from fl_debias.protocol.training import Train
from tests.support.commands import Command
from tests.support.network import Network
from tests.support.runs import TRAINING_ONLY, private_state, run, same, weights

GB = 1 << 30
# FedAvg, which notes where it runs. It is slow enough for every worker to get a client.
WITNESS = """
import os, pathlib, time
import fl_debias

class Witness(fl_debias.Algorithm):
    def phases(self, model, plugins):
        pathlib.Path(__file__).with_name("on-" + os.environ.get("{variable}", "")).touch()
        time.sleep(0.2)
        return super().phases(model, plugins)
"""
WITNESSED = (*TRAINING_ONLY, "algorithm.name=witness:Witness")


def config(*words):
    return resolve("demo", read_overrides(["clients=10", *words]))


@pytest.mark.parametrize(
    ("words", "machine", "workers", "share"),
    [
        (["workers=3"], Machine(2, []), 3, 0.0),
        (["workers=6"], Machine(2, [GB] * 2), 6, 0.3333),
        (["workers=50"], Machine(2, [GB]), 10, 0.0999),
        (["gpu_share=0.5"], Machine(16, [80 * GB]), 2, 0.5),
        ([], Machine(16, [2 * GB] * 2), 2, 1.0),
        ([], Machine(16, [4 * GB]), 3, 0.3333),
        ([], Machine(2, [80 * GB]), 2, 0.5),
        (["device=cpu"], Machine(2, [80 * GB]), 2, 0.0),
    ],
)
def test_gpus_are_shared_out(words, machine, workers, share):
    planned = Resources.plan(config(*words), machine).federation_config()
    assert f"init-args-num-cpus={workers} " in planned
    assert planned.endswith(f"client-resources-num-gpus={share}")


@pytest.mark.parametrize("gpus", [1, 2, 8])
def test_flower_starts_as_many_workers_as_were_planned(monkeypatch, gpus):
    for workers in range(gpus, 100 * gpus + 1, gpus):
        nodes = [{"Resources": {"CPU": workers, "GPU": gpus}}]
        monkeypatch.setattr(ray, "nodes", nodes.copy)
        share = Resources(1000, workers, gpus, False).federation_config().rpartition("=")[2]
        carried = SimulationConfig(client_resources_num_gpus=float(share)).client_resources_num_gpus
        assert pool_size_from_resources({"num_cpus": 1, "num_gpus": carried}) == workers
        assert carried * workers / gpus > 0.98


def test_a_clients_memory_follows_its_model_and_its_batch():
    cases = [], ["model.width=8"], ["model.width=8", "train.batch_size=5000"]
    small, wide, batched = (client_bytes(survey(config(*words))) - CONTEXT_BYTES for words in cases)
    assert 0 < 10 * small < wide < batched / 2


def test_a_cluster_gets_no_more_workers_than_there_are_clients():
    planned = Resources.plan_cluster(config(), [Machine(64, [])] * 2)
    assert (planned.workers, planned.cluster_cores) == (10, 12)
    assert "init-args" not in planned.federation_config()


def test_running_out_of_memory_names_the_settings(tmp_path, monkeypatch):
    monkeypatch.setitem(handlers.HANDLERS, "Train", (Train, lambda *_: torch.empty(1 << 50)))
    with pytest.raises(RunError, match=r"out of memory.*workers.*train\.batch_size"):
        run(tmp_path, *TRAINING_ONLY)


def places():
    return {path.name.removeprefix("on-") for path in Path().glob("on-*")}


def test_clients_are_placed_on_both_of_two_logical_gpus():
    Path("witness.py").write_text(WITNESS.format(variable="CUDA_VISIBLE_DEVICES"))
    launcher = (
        "from fl_debias.launch.resources import Machine\n"
        "Machine.local = lambda: Machine(2, [8 << 30] * 2)\n"
        "from fl_debias.cli import main; main()"
    )
    output = Command("run", "demo", *WITNESSED, entry=("-c", launcher)).finish()
    assert "2 at a time on 2 GPUs" in output
    assert places() == {"0", "1"}


@pytest.fixture
def cluster(tmp_path):
    """Two Ray nodes. Ray listens on every interface, so they get a namespace with no way out."""
    network = Network("ray")
    if not network.is_real:
        pytest.skip("cannot make a network namespace")
    address, hidden = "10.77.0.1:6379", tmp_path / "hidden"
    hidden.mkdir()
    common = "ray start --block --node-ip-address=10.77.0.1 --num-cpus=1 --num-gpus=0"
    common += " --object-store-memory=100000000 --disable-usage-stats"
    try:
        with ProcessTree(tmp_path / "ray.log") as tree:
            del tree.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
            head = f"NODE=head {common} --head --include-dashboard=false"
            nodes = [tree.start([*network.on("ray"), "sh", "-c", head])]
            # `ip netns exec` gives each command its own mounts: this one cannot see `hidden`.
            other = f'mount -t tmpfs none "$0" && NODE=other {common} --address={address}'
            nodes.append(tree.start([*network.on("ray"), "sh", "-c", other, hidden]))
            deadline = time.monotonic() + 200
            while tree.log.read_text().count("Ray runtime started") < 2:
                assert time.monotonic() < deadline, tree.log.read_text()
                assert not any(node.poll() for node in nodes), tree.log.read_text()
                time.sleep(0.2)
            token = {k: v for k, v in tree.environment.items() if k.startswith("RAY_AUTH")}
            yield {"prefix": network.on("ray"), "environment": {"RAY_ADDRESS": address} | token}
    finally:
        network.close()


def test_two_ray_nodes_give_one_nodes_weights_or_refuse_a_folder_they_do_not_share(cluster):
    Path("witness.py").write_text(WITNESS.format(variable="NODE"))
    refused = Command("run", "demo", *TRAINING_ONLY, "--out", "hidden/run", **cluster)
    alone = run(Path("alone"), *TRAINING_ONLY)
    assert "Put --out on a file system that every node mounts" in refused.finish(status=2)

    output = Command("run", "demo", *WITNESSED, "--out", "run", **cluster).finish()
    assert "2 at a time on the CPU of the Ray cluster" in output
    assert places() == {"head", "other"}
    folder = RunFolder(Path("run"))
    assert same(weights(folder), weights(alone))
    assert same(private_state(folder), private_state(alone))
    assert not list(folder.path.glob(".cluster*"))
