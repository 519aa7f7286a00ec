"""Federated learning that removes client bias (DBE) and shortcuts (BISE), on Flower."""

from typing import TYPE_CHECKING

from bise_pruning.lazy import lazy_names

if TYPE_CHECKING:
    from fl_debias.algorithms.base import Algorithm, Phase, Plugin, ServerPlugin, Step, Update
    from fl_debias.base.errors import RunError, UserError
    from fl_debias.base.settings import Settings
    from fl_debias.commands.api import Run, evaluate, run
    from fl_debias.inference.newcomer import personalize
    from fl_debias.inference.predictor import Predictor
    from fl_debias.inference.trained import load_model

__all__ = [
    "Algorithm",
    "Phase",
    "Plugin",
    "Predictor",
    "Run",
    "RunError",
    "ServerPlugin",
    "Settings",
    "Step",
    "Update",
    "UserError",
    "evaluate",
    "load_model",
    "personalize",
    "run",
]

_HOMES = dict.fromkeys(__all__, "algorithms.base") | {
    "Predictor": "inference.predictor",
    "Run": "commands.api",
    "evaluate": "commands.api",
    "run": "commands.api",
    "RunError": "base.errors",
    "UserError": "base.errors",
    "load_model": "inference.trained",
    "personalize": "inference.newcomer",
}
__getattr__ = lazy_names(__name__, _HOMES)
