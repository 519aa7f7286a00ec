"""Import modules ahead of their use."""

import gc
import importlib


def preload(*modules: str) -> None:
    """The collector would walk their million objects many times over, and free none."""
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
