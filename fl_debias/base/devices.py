"""The device that a process works on."""

import logging
import os

import torch

from fl_debias.base.errors import UserError

# What PyTorch raises for a driver that is too old, or a GPU that is busy or not built for.
_UNUSABLE = RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError
log = logging.getLogger("flwr.fl_debias")


def gpu_memories() -> list[int]:
    """Each usable GPU's bytes. It starts no context, which would keep the GPU from a worker."""
    try:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
        return [torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus]
    except _UNUSABLE as error:
        log.warning("The GPU cannot be used: %s", error)
        return []


def pick_device(setting: str) -> torch.device:
    if setting == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # or its sums vary in order
    try:
        _start_cuda()
    except _UNUSABLE as error:
        if "out of memory" in str(error):  # fewer workers would fit
            raise
        if setting == "cuda":
            raise UserError(f"device=cuda, but the GPU cannot be used: {error}") from error
        log.warning("The GPU cannot be used, so the CPU is: %s", error)
        return torch.device("cpu")
    _keep_to_float32_and_one_order()
    return torch.device("cuda")


def _start_cuda() -> None:
    """`seeds.seeded` reaches a GPU only after this. Some faults show only in a kernel."""
    torch.ones(1, device="cuda").add_(1).item()


def _keep_to_float32_and_one_order() -> None:
    """TF32 has ten bits, too few for the check after a cut."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = False
    if not torch.are_deterministic_algorithms_enabled():
        # An operation that has no deterministic form still runs, and is named in the log.
        torch.set_deterministic_debug_mode("warn")
