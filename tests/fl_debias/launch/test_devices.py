"""A GPU that cannot be used, and what is asked of one that can."""

import os

import pytest
import torch

from fl_debias.base import devices
from fl_debias.base.errors import UserError
from fl_debias.config.resolve import resolve
from fl_debias.launch.resources import Resources


def raising(text):
    def fail(*_):
        raise RuntimeError(text)

    return fail


@pytest.fixture(autouse=True)
def _one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(os, "environ", {})


@pytest.mark.parametrize("is_available", [False, True])
@pytest.mark.parametrize("device", ["cpu", "auto"])
def test_a_gpu_that_is_listed_but_does_not_start_is_left_out(monkeypatch, device, is_available):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
    monkeypatch.setattr(torch.cuda, "get_device_properties", raising("The driver is too old."))
    assert Resources.plan(resolve("demo", {"device": device})).gpus == 0


def test_a_gpu_that_runs_no_kernel_is_passed_over_unless_it_was_asked_for(monkeypatch):
    monkeypatch.setattr(devices, "_start_cuda", raising("no kernel image is available"))
    assert devices.pick_device("auto").type == devices.pick_device("cpu").type == "cpu"
    with pytest.raises(UserError, match=r"device=cuda.*no kernel image"):
        devices.pick_device("cuda")


def test_one_worker_too_many_does_not_move_to_the_cpu(monkeypatch):
    monkeypatch.setattr(devices, "_start_cuda", raising("CUDA error: out of memory"))
    with pytest.raises(RuntimeError, match="out of memory"):
        devices.pick_device("auto")


def test_cuda_is_deterministic_and_in_full_float32(monkeypatch):
    monkeypatch.setattr(devices, "_start_cuda", lambda: None)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        assert devices.pick_device("auto").type == "cuda"
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.set_deterministic_debug_mode("default")
    assert not torch.backends.cudnn.benchmark
    assert not torch.backends.cudnn.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
