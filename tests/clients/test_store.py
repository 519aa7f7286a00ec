"""Private state reaches the disk before the reply, with one sync for many clients."""

import errno
import os
import sys
from pathlib import Path

import pytest
import torch

from clients import handlers
from clients.node.store import Store
from fl_debias.base import storage
from fl_debias.base.errors import RunError
from tests.support.runs import run

STATE = {"offset": torch.ones(3)}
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
    small = "model.width=0.1", "bise.enabled=false", "analysis=false", "calibration.enabled=false"
    folder = run(Path("run"), "clients=12", "partition.kind=iid", "rounds=1", *small)
    assert syncs["Train"] == syncs["Score"] == ["all"]
    assert syncs["Describe"] == []
    assert len(list(folder.clients.glob("*/state-000001.safetensors"))) == 12


@linux_only
def test_one_client_syncs_only_its_own_file_and_folder(synced, tmp_path):
    with storage.syncing_once():
        Store(tmp_path).save(1, STATE, None)
        assert synced == []
    assert synced == [str(tmp_path / "state-000001.safetensors"), str(tmp_path)]
    Store(tmp_path).save(2, STATE, 1)
    assert "state-000002" in synced[2]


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
