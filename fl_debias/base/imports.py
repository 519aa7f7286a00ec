"""Code named in settings: a user's `module:attribute`, or an optional dependency."""

import importlib
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

from fl_debias.base.errors import UserError


def import_attribute(reference: str) -> Any:
    """The module may be installed, on PYTHONPATH, or in the working folder."""
    module, _, attribute = reference.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise UserError(f"Cannot load '{reference}': {type(error).__name__}: {error}") from error


def import_extra(module: str, extra: str) -> ModuleType:
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        raise UserError(
            f"This needs {module}: in the fl-debias checkout, run pip install '.[{extra}]'."
        )
    return importlib.import_module(module)
