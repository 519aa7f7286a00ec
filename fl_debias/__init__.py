"""Federated learning that removes client bias (DBE) and shortcuts (BISE), on Flower."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fl_debias.algorithms.base import Algorithm, Phase, Plugin, ServerPlugin, Step, Update
    from fl_debias.errors import RunError, UserError
    from fl_debias.predictor import Predictor
    from fl_debias.settings import Settings
    from fl_debias.trained import load_model, personalize

__all__ = [
    "Algorithm",
    "Phase",
    "Plugin",
    "Predictor",
    "RunError",
    "ServerPlugin",
    "Settings",
    "Step",
    "Update",
    "UserError",
    "load_model",
    "personalize",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that importing the package does not load torch."""
    if name in __all__:
        for home in ("errors", "settings", "algorithms.base", "trained", "predictor"):
            if hasattr(module := import_module(f"{__name__}.{home}"), name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
