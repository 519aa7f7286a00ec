"""BISE for any PyTorch classifier: find a smaller, less biased network inside a trained one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bise_pruning.errors import BiseError
    from bise_pruning.extraction import Extraction, extract
    from bise_pruning.settings import FinetuneSettings, SearchSettings
    from bise_pruning.storage import load

__all__ = ["BiseError", "Extraction", "FinetuneSettings", "SearchSettings", "extract", "load"]

_HOMES = {
    "BiseError": "errors",
    "Extraction": "extraction",
    "FinetuneSettings": "settings",
    "SearchSettings": "settings",
    "extract": "extraction",
    "load": "storage",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that importing the package does not load torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
