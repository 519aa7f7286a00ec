"""Savings for a process that is wholly ours. A program that imports fl_debias gets none of them."""

import ctypes
import gc
import importlib
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def prepare(*modules: str) -> None:
    """Import these modules, and tune the process's memory."""
    if platform.libc_ver()[0] == "glibc":
        # It would hand each batch's buffers back to the system, and fault them in again.
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    gc.disable()  # it would walk the modules' objects many times over, and free none
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()
