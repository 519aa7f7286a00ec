"""BISE for any PyTorch model: find a smaller, less biased network inside a trained one."""

from typing import TYPE_CHECKING

from bise_pruning.lazy import lazy_names

if TYPE_CHECKING:
    from bise_pruning.errors import BiseError
    from bise_pruning.extraction import extract
    from bise_pruning.result import Extraction
    from bise_pruning.settings import FinetuneSettings, SearchSettings
    from bise_pruning.storage import load

__all__ = ["BiseError", "Extraction", "FinetuneSettings", "SearchSettings", "extract", "load"]

_HOMES = {
    "BiseError": "errors",
    "Extraction": "result",
    "FinetuneSettings": "settings",
    "SearchSettings": "settings",
    "extract": "extraction",
    "load": "storage",
}
__getattr__ = lazy_names(__name__, _HOMES)
