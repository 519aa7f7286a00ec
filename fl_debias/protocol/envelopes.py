"""What a node receives and returns, as JSON fields and named tensors. Nothing is pickled."""

from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, TypeVar, get_type_hints

from pydantic import TypeAdapter
from torch import Tensor

from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors, prefixed, section

T = TypeVar("T")


@dataclass(frozen=True)
class SignedKey:
    public: str
    signature: str  # by the site's node key; a simulated client has none


@dataclass(frozen=True)
class Dealt:
    sealed: dict[str, str]  # for each client, its share of the dealer's own mask


@dataclass(frozen=True)
class Masking:
    nonce: str
    clients: list[str]  # in the sum; with none, the work is done and nothing is sent
    dealt: dict[str, Dealt] = field(default_factory=dict)  # only where some may drop out
    crowds: list[list[str]] = field(default_factory=list)  # the run's clients, by their role


@dataclass(frozen=True)
class Briefing:
    """It goes with every order, so that a restarted client needs no catching up."""

    config: Json
    agreed: Json | None  # the schema, once there is one
    state_root: str | None = None  # in a simulation: where the clients' disks are
    identity: str | None = None  # on real sites: the run's name on theirs
    edition: int = 0  # how often the run's results were replaced
    keys: dict[str, SignedKey] = field(default_factory=dict)  # for secure sums


@dataclass(frozen=True)
class Order:
    briefing: Briefing
    kind: str  # the class of the request or question
    fields: Json
    tensors: Tensors
    among: int  # how many clients are asked in all
    masking: Masking | None = None  # for a request of a secure run


@dataclass(frozen=True)
class Failure:
    cause: str
    is_bad_data: bool = False


@dataclass(frozen=True)
class Reply:
    """For all the clients that a node was asked about."""

    failures: dict[str, Failure] = field(default_factory=dict)
    # For a question: each answer's fields. Its tensors are under its position among them.
    answers: dict[str, Json] = field(default_factory=dict)
    tensors: Tensors = field(default_factory=dict)  # for a request: only "sums"


def pack(content: Any) -> tuple[Json, Tensors]:
    """Take a dataclass apart."""
    plain: Json = {}
    tensors: Tensors = {}
    for name, form in _forms(content.__class__).items():
        value = getattr(content, name)
        if isinstance(form, TypeAdapter):
            plain[name] = form.dump_python(value, mode="json")
        else:
            tensors |= {name: value} if form is Tensor else prefixed(name, value)
    return plain, tensors


def unpack(kind: type[T], plain: Json, tensors: Tensors) -> T:
    """The inverse of `pack`. Raises KeyError, TypeError or ValueError for anything else."""
    values = {}
    for name, form in _forms(kind).items():  # type: ignore[arg-type]
        if isinstance(form, TypeAdapter):
            values[name] = form.validate_python(plain[name])
        else:
            values[name] = tensors[name] if form is Tensor else section(name, tensors)
    return kind(**values)


@cache
def _forms(kind: Any) -> dict[str, Any]:
    hints = {f.name: get_type_hints(kind, include_extras=True)[f.name] for f in fields(kind)}
    return {
        k: hint if hint in (Tensor, Tensors) else TypeAdapter(hint) for k, hint in hints.items()
    }
