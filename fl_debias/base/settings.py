"""Field types shared by the settings models, which live beside the code they steer."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator

from bise_pruning.settings import Settings
from fl_debias.base.errors import UserError

__all__ = ["AbsolutePath", "Flat", "Holder", "Listed", "Settings", "did_you_mean", "one_of"]

Flat = dict[str, Any]  # settings by their dotted keys


@dataclass(frozen=True, eq=False)
class _Held:
    """Compared by identity, which a DataFrame is not."""

    thing: Any


class Holder(Settings):
    """Settings that can carry an object in memory along. It is never stored or sent."""

    _held: _Held | None = None

    def holding(self, thing: Any) -> Self:
        copy = self.model_copy()
        copy._held = None if thing is None else _Held(thing)
        return copy

    @property
    def thing(self) -> Any:
        return self._held and self._held.thing

    def held(self, argument: str) -> Any:
        """`argument` is the name under which Python's callers pass it."""
        if self._held is None:
            raise UserError(
                f"This run was made from an object in memory, its {argument}, which is not stored "
                f"with it. In Python, pass that object again as {argument}=."
            )
        return self._held.thing


def _as_list(value: Any) -> Any:
    if not isinstance(value, str):
        return [] if value is None else value
    items = (item.strip().strip("'\"") for item in value.strip("[] ").split(","))
    return [item for item in items if item]


# Accepts "a,b" and "[a, b]", as typed on a command line.
Listed = BeforeValidator(_as_list)
# Flower's processes do not share the user's working folder.
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    for match in difflib.get_close_matches(word, choices, n=1, cutoff=0.5):
        return f"Did you mean '{match}'?"
    return f"The choices are: {', '.join(choices[:30])}{', ...' if len(choices) > 30 else ''}."


def one_of(name: str, choices: Iterable[str]) -> str:
    """For validators of names that come from a registry."""
    if name not in (choices := list(choices)):
        raise ValueError(f"'{name}' is unknown. {did_you_mean(name, choices)}")
    return name


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def nest(flat: Flat) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, leaf = key.split(".")
        place = nested
        for name in sections:
            place = place.setdefault(name, {})
        place[leaf] = value
    return nested
