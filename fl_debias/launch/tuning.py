"""Savings for a process that is wholly ours. A program that imports fl_debias gets none of them."""

import ctypes
import gc
import importlib
import inspect
import platform
from collections.abc import Callable
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def prepare(*modules: str) -> None:
    """Import torch and these modules, and tune the process."""
    if platform.libc_ver()[0] == "glibc":
        # It would hand each batch's buffers back to the system, and fault them in again.
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    gc.disable()  # it would walk the modules' objects many times over, and free none
    try:
        _leave_the_compiler_out()
        for module in modules:
            importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def _leave_the_compiler_out() -> None:
    """These import torch's compiler, for over a second, only to tell it to pass them over.

    We compile extractors alone, which call none of them.
    """
    import torch
    from torch.utils import flop_counter

    counter = getattr(flop_counter, "_FlopCounterMode", flop_counter.FlopCounterMode)
    for home, name in (
        (torch.optim.Optimizer, "add_param_group"),
        (torch.optim.Optimizer, "zero_grad"),
        (counter, "__torch_dispatch__"),
    ):
        if hasattr(home, name):
            setattr(home, name, inspect.unwrap(getattr(home, name)))

    def eager(step: Callable[..., Any]) -> Callable[..., Any]:
        def run(optimizer: torch.optim.Optimizer, *arguments: Any, **options: Any) -> Any:
            with torch.set_grad_enabled(optimizer.defaults["differentiable"]):
                return step(optimizer, *arguments, **options)

        run.hooked = True  # type: ignore[attr-defined]  # or torch adds a call of the profiler
        return run

    for kind in (torch.optim.SGD, torch.optim.Adam):
        kind.step = eager(inspect.unwrap(kind.step))  # type: ignore[method-assign]
