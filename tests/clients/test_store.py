"""Private state reaches the disk before the reply, with one sync for many clients."""

import errno
import os
import sys
from pathlib import Path

import pytest
import torch

from clients import handlers
from clients.node.store import Store, saving_together
from fl_debias.base import storage
from fl_debias.base.errors import RunError
from tests.support.runs import run

STATE = {"offset": torch.ones(3)}
TWELVE = (
    *("clients=12", "partition.kind=iid", "model.width=0.1"),
    *("bise.enabled=false", "analysis=false", "calibration.enabled=false"),
)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs syncfs and /proc")


@pytest.fixture
def synced(monkeypatch):
    """The names of the files synced, and "all" for a whole file system."""
    names, whole = [], storage._sync_file_system
    monkeypatch.setattr(os, "fsync", lambda at: names.append(os.readlink(f"/proc/self/fd/{at}")))
    monkeypatch.setattr(storage, "_sync_file_system", lambda at: (whole(at), names.append("all")))
    return names


@linux_only
def test_a_message_for_many_clients_syncs_once_before_it_is_answered(synced, monkeypatch):
    answer, syncs = handlers.answer, {}

    def watched(node, order, names, debug):
        synced.clear()
        reply = answer(node, order, names, debug)
        syncs[order.kind] = synced.copy()
        return reply

    monkeypatch.setattr(handlers, "answer", watched)
    folder = run(Path("run"), *TWELVE, "rounds=1")
    assert syncs["Train"] == syncs["Score"] == ["all"]
    assert syncs["Describe"] == []
    assert len(list(folder.clients.glob("*/state-000001.safetensors"))) == 12


@linux_only
def test_one_client_syncs_only_its_own_file_and_folder(synced, tmp_path):
    with storage.syncing_once():
        Store(tmp_path).save(1, STATE, None)
        assert synced == []
    own = tmp_path / "state-000001.safetensors", tmp_path, tmp_path.parent  # it may be new there
    assert sorted(synced) == sorted(map(str, own))
    Store(tmp_path).save(2, STATE, 1)
    assert "state-000002" in synced[3]


def test_a_failed_sync_fails_the_message(monkeypatch, tmp_path):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(RunError, match="No space left"), storage.syncing_once():
        Store(tmp_path).save(1, STATE, None)


def test_a_power_cut_before_the_sync_costs_only_the_unanswered_round(tmp_path):
    store = Store(tmp_path)
    for version in (1, 2, 3):
        store.save(version, {"offset": torch.tensor([version])}, version - 1 or None)
    (tmp_path / "state-000003.safetensors").write_bytes(b"")
    assert [store.load(version)["offset"].item() for version in (1, 2)] == [1, 2]
    store.save(3, STATE, 2)
    assert torch.equal(store.load(3)["offset"], STATE["offset"])


def test_states_do_not_depend_on_the_size_of_a_batch(monkeypatch):
    def states(size):
        monkeypatch.setattr(handlers, "CLIENTS_IN_A_BATCH", size)
        root = run(Path(f"run-{size}"), *TWELVE, "rounds=2").clients
        files = root.glob("*/state-000002.safetensors")
        return {path.parent.name: storage.read_tensors(path)[0] for path in files}

    alone = states(1)
    assert len(alone) == 12
    torch.testing.assert_close(states(5), alone, rtol=0, atol=0)


def test_only_a_small_state_waits_in_memory(tmp_path):
    small, large = Store(tmp_path / "small"), Store(tmp_path / "large")
    with saving_together():
        small.save(1, STATE, None)
        large.save(1, {"head": torch.ones(100_000)}, None)
        assert [path.parent for path in tmp_path.glob("*/state-*")] == [large.folder]
    for store in (small, large):
        store.read_ahead(1)
        (store.folder / "state-000001.safetensors").unlink()
    assert torch.equal(small.load(1)["offset"], STATE["offset"])
    with pytest.raises(RunError, match="state"):
        large.load(1)


def test_a_state_that_cannot_be_written_fails_its_whole_batch(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RunError, match="file"), saving_together():
        Store(tmp_path / "file" / "client").save(1, STATE, None)


def test_a_damaged_state_fails_only_its_own_client_of_a_batch(monkeypatch):
    answer, failures = handlers.answer, {}

    def damaging(node, order, names, debug):
        if order.kind == "Train" and order.fields["round"] == 2:
            folder = node.client(order.briefing, names[3], has_begun=True).folder
            (folder / "state-000001.safetensors").write_bytes(b"")
        reply = answer(node, order, names, debug)
        failures.update({names.index(name): own for name, own in reply.failures.items()})
        return reply

    monkeypatch.setattr(handlers, "answer", damaging)
    with pytest.raises(RunError, match="private state"):
        run(Path("run"), *TWELVE, "rounds=2")
    assert list(failures) == [3]
