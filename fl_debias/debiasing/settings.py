"""How a run uses BISE: where it searches, how it fine-tunes, and what it is compared with."""

from typing import Annotated, Literal

from pydantic import Field

from bise_pruning.settings import FinetuneSettings, SearchSettings
from fl_debias.base.settings import AbsolutePath, Listed
from fl_debias.data.inputs.augment import Augmentation

Baseline = Literal["random", "magnitude", "last-layer", "finetune-only", "reweighted"]


class FinetuneStage(FinetuneSettings):
    enabled: bool = True
    """Fine-tune the pruned model."""
    rounds: int = Field(default=30, ge=1)
    """In a federation, the steps are spread over this many rounds."""
    server_momentum: float = Field(default=0.0, ge=0, lt=1)
    """Share of the last round's change that the server adds again. For rounds of a few steps."""
    augment: Augmentation = "none"
    """Random changes to the images."""

    def steps_of(self, round_: int) -> range:
        return range(
            (round_ - 1) * self.steps // self.federated_rounds,
            round_ * self.steps // self.federated_rounds,
        )

    @property
    def federated_rounds(self) -> int:
        return min(self.rounds, self.steps)


class BiseSettings(SearchSettings):
    enabled: bool | None = None
    """By default BISE runs where there are bias labels and a global model."""
    where: Literal["federated", "central"] = "federated"
    """On the clients, or on data that the operator holds."""
    data_path: AbsolutePath | None = None
    """The operator's data, in the form of `data.path`. Without it, a simulation pools its own."""
    bias_labels: bool = True
    """If false, or if there are none, a briefly trained model's predictions stand in for them."""
    augment: Augmentation = "none"
    """Random changes to the images during the search."""
    baselines: Annotated[list[Baseline], Listed] = ["random", "magnitude"]
    """Any of `random`, `magnitude`, `last-layer`, `finetune-only` and `reweighted`."""
    reweighted_factor: int = Field(default=3, ge=1)
    """Training from scratch gets this many times fine-tuning's steps and rounds."""
    finetune: FinetuneStage = FinetuneStage()
