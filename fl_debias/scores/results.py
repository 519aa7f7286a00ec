"""What a run folder keeps of a stage: the sums behind its figures."""

from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

import torch
from torch import Tensor

from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors

_PARTS = {"trained": "", "apart": "held_out_"}  # with the prefix of their keys in the file


class Ranking(TypedDict):
    """Over sets of rows: all of them, and then those of each value of each ranked attribute."""

    rows: int
    auc: list[list[float | None]]  # [sets, questions]
    chances: NotRequired[list[list[list[list[float]]]]]  # [sets, questions, 3, bins]
    informed: NotRequired[dict[str, float | None]]  # the AUC if the model also knew a bias


@dataclass
class Tally:
    """Some clients' sums. `protocol.scoring.Score` says what each name holds."""

    counts: Tensors = field(default_factory=dict)
    noised: Tensors = field(default_factory=dict)  # as they were released, under an epsilon
    ranking: Ranking | None = None

    @property
    def noise(self) -> float:
        """Its standard deviation, in each count of the test rows."""
        return float(self.noised.get("noise", 0))


@dataclass
class StageResult:
    trained: Tally = field(default_factory=Tally)
    apart: Tally = field(default_factory=Tally)  # the clients that were held out
    clients: dict[str, Json] = field(default_factory=dict)  # all who scored it, with any figures
    late: list[str] = field(default_factory=list)
    held_out: list[str] = field(default_factory=list)
    parameters: int = 0
    macs: int = 0
    decision: Json = field(default_factory=dict)
    fit: Json = field(default_factory=dict)  # what else the rows that it was fitted to showed

    @classmethod
    def of(cls, stored: Json) -> "StageResult":
        fields = {key: stored[key] for key in cls.__dataclass_fields__ if key in stored}
        for name, prefix in _PARTS.items():
            counts, noised = (_tensors(stored.get(prefix + k, {})) for k in ("counts", "noised"))
            fields[name] = Tally(counts, noised, stored.get(f"{prefix}ranking"))
        return cls(**fields)

    def json(self) -> Json:
        stored = {key: value for key, value in vars(self).items() if key not in _PARTS}
        for name, prefix in _PARTS.items():
            own: Tally = getattr(self, name)
            parts = {"counts": _lists(own.counts), "noised": _lists(own.noised)}
            stored |= {prefix + k: v for k, v in (parts | {"ranking": own.ranking}).items() if v}
        return stored


def _tensors(lists: Json) -> Tensors:
    def exactly(own: object) -> Tensor:
        table = torch.tensor(own)
        return torch.tensor(own, dtype=torch.float64) if table.is_floating_point() else table

    return {name: exactly(own) for name, own in lists.items()}


def _lists(tensors: Tensors) -> Json:
    return {name: table.tolist() for name, table in sorted(tensors.items())}
