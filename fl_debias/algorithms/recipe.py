"""The local training recipe."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import nn

from fl_debias.base.settings import Listed, Settings
from fl_debias.data.inputs.augment import Augmentation


class TrainSettings(Settings):
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    """The clients' optimiser."""
    lr: float = Field(default=0.05, gt=0)
    """Learning rate."""
    private_rate: float = Field(default=1.0, gt=0)
    """The rate of PRBM and other plug-in parameters, as a multiple of `train.lr`."""
    momentum: float = Field(default=0.9, ge=0, lt=1)
    """For SGD."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Not applied to PRBM."""
    batch_size: int = Field(default=32, ge=1)
    """A smaller client trains on one batch of all it has."""
    epochs: int = Field(default=1, ge=1)
    """Local passes in a round."""
    drop_last: bool = False
    """Skip each epoch's last, partial batch."""
    clip: float | None = Field(default=5.0, gt=0)
    """Largest gradient norm; null for no clipping."""
    schedule: Literal["constant", "cosine", "linear", "steps"] = "constant"
    """How the rate changes over the rounds."""
    milestones: Annotated[list[int], Listed] = []
    """With `steps`: the rounds after which the rate falls tenfold."""
    past_rates: Annotated[list[PositiveFloat], Listed] = []
    """With `cosine`: the rates of the first rounds. `resume rounds=N` records them here, and the
    cosine then spans only the rounds that are added."""
    restart_lr: float | None = Field(default=None, gt=0)
    """The rate at which that cosine begins. By default the last of `past_rates`."""
    keep_optimizer: bool = False
    """Carry each client's optimiser state into its next round, as central training would."""
    augment: Augmentation = "none"
    """Random changes to training images: `none`, `flip`, `crop-flip` or `affine`. Or your own
    `module:function`, from a batch of inputs to a batch."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """With `bfloat16` the extractor trains in mixed precision; weights stay float32."""
    kernels: Literal["auto", "torch", "cuda-graphs"] = "auto"
    """How the extractor runs: with our own CPU kernels where they apply (the `fast` extra), as it
    is, or compiled into CUDA graphs."""

    def rate(self, round_: int, rounds: int) -> float:
        if round_ <= (past := len(self.past_rates)):
            return self.past_rates[round_ - 1]
        if self.schedule == "cosine":
            first = (self.restart_lr or self.past_rates[-1]) if past else self.lr
            return first * (1 + math.cos(math.pi * (round_ - past - 1) / (rounds - past))) / 2
        if self.schedule == "linear":
            return self.lr * (1 - (round_ - 1) / rounds)
        return self.lr * 0.1 ** sum(round_ > milestone for milestone in self.milestones)

    def build_optimizer(
        self, weights: Sequence[nn.Parameter], private: Sequence[nn.Parameter], lr: float
    ) -> torch.optim.Optimizer:
        groups = [
            {"params": weights, "weight_decay": self.weight_decay},
            {"params": private, "weight_decay": 0.0, "lr": lr * self.private_rate},
        ]
        if self.optimizer == "sgd":
            return torch.optim.SGD(groups, lr, self.momentum, fused=True)
        adam = torch.optim.Adam if self.optimizer == "adam" else torch.optim.AdamW
        return adam(groups, lr, fused=True)
