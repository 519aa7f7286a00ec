"""Field types shared by the settings models, which live beside the code they steer."""

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from bise_pruning.settings import Settings

__all__ = ["AbsolutePath", "Listed", "Settings", "did_you_mean", "one_of"]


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
