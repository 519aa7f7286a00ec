"""A round of fine-tuning, or of a baseline that retrains."""

from dataclasses import dataclass

from torch import Tensor

from bise_pruning.structure import Plan
from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Schema
from fl_debias.protocol.averaging import ModelSums
from fl_debias.protocol.requests import Request, Sizes, require_share


@dataclass(frozen=True)
class Finetune(Request[ModelSums]):
    stage: str
    round: int
    plan: Plan
    trained: Tensors
    fixed: Tensors
    counts: Tensor  # of all the clients; each works out its own weight from these

    def layout(self, schema: Schema) -> ModelSums:
        return ModelSums(self.trained)

    def check(self, sums: ModelSums, sizes: Sizes) -> None:
        require_share(sums.share)
