"""Objects in memory, such as a DataFrame or a module, that a run's settings can only name."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from fl_debias.base.errors import UserError

_OBJECTS: ContextVar[dict[str, Any]] = ContextVar("supplied")


@contextmanager
def supplying(**objects: Any) -> Iterator[None]:
    """Lend objects to a block. One that is None leaves an outer block's in place."""
    given = {name: value for name, value in objects.items() if value is not None}
    token = _OBJECTS.set(_OBJECTS.get({}) | given)
    try:
        yield
    finally:
        _OBJECTS.reset(token)


def is_supplied(name: str) -> bool:
    return name in _OBJECTS.get({})


def supplied(name: str) -> Any:
    if not is_supplied(name):
        raise UserError(
            f"This run was made from an object in memory, its {name}, which is not stored with "
            f"it. In Python, pass that object again as {name}=."
        )
    return _OBJECTS.get()[name]
