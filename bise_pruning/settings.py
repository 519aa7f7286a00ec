"""Typed settings for the mask search and for fine-tuning."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Weighting = Literal["group", "aligned", "none"]


class Settings(BaseModel):
    """Immutable, and strict about unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        validate_default=True,
    )


class SearchSettings(Settings):
    schedule: Literal["sampled", "epochs"] = "sampled"
    """Draw batches in proportion to the weights, or pass over all the data with weighted losses."""
    steps: int = Field(default=100, ge=1)
    """Mask steps of the `sampled` schedule."""
    epochs: int = Field(default=100, ge=1)
    """Passes of the `epochs` schedule."""
    batch_size: int = Field(default=256, ge=2)
    """Samples in a mask step."""
    weighting: Weighting = "group"
    """Equal weight for each group, the paper's aligned-or-conflicting weights, or none."""
    gamma: float = Field(default=1.0, ge=0)
    """Weight of the mutual information between the bias and its probe."""
    gates: Literal["random", "hard"] = "random"
    """While searching, open a gate with probability sigmoid(logit / tau), or when logit >= 0."""
    initial_logit: float = Field(default=2.0, ge=0)
    """Where every mask logit starts."""
    halvings: int = Field(default=4, ge=0, le=30)
    """The search has this many equal stages; tau starts at 1 and halves after each."""
    optimizer: Literal["adam", "sgd"] = "adam"
    """For the mask logits. SGD has momentum 0.9 and weight decay 1e-4."""
    lr: float | None = Field(default=None, gt=0)
    """By default 0.01 for SGD, and for Adam 20 divided by the number of steps."""
    probe_lr: float = Field(default=0.1, gt=0)
    """SGD rate of the bias probes."""
    probe_momentum: float = Field(default=0.0, ge=0, lt=1)
    """Their momentum."""
    probe_weight_decay: float = Field(default=0.0, ge=0)
    """Their weight decay."""
    probe_epochs: int = Field(default=10, ge=0)
    """Passes that train the probes first; with `epochs`, again after each change of tau."""
    max_rows: int | None = Field(default=None, ge=2)
    """Search on a fixed random part of the training data, of at most this many rows in all."""
    sparsity: float | None = Field(default=None, gt=0, lt=1)
    """The share of the parameters to remove. By default, only what lowers the loss goes."""
    mac_sparsity: float | None = Field(default=None, gt=0, lt=1)
    """The share of the arithmetic (multiply-accumulates) to remove, for a faster model."""
    multiple: int = Field(default=1, ge=1)
    """Round each pruned layer's width to a multiple of this. CPU kernels like 16."""
    select: Literal["last", "best"] = "last"
    """Keep the last masks, or those that score best on validation data."""
    weigh_validation: bool = True
    """Score that data with the groups' weights. Turn it off if its groups are equally large."""

    @classmethod
    def paper(cls, **changes: Any) -> "SearchSettings":
        """The published recipe."""
        recipe = {
            "schedule": "epochs",
            "batch_size": 100,
            "weighting": "aligned",
            "gates": "hard",
            "initial_logit": 0.0,
            "halvings": 10,
            "optimizer": "sgd",
            "probe_momentum": 0.9,
            "probe_weight_decay": 1e-4,
            "probe_epochs": 50,
            "max_rows": 50_000,
        }
        return cls.model_validate(recipe | changes)

    @property
    def rounds(self) -> int:
        """A round is a step or an epoch, as the schedule has it."""
        return self.steps if self.schedule == "sampled" else self.epochs

    def tau(self, round_: int) -> float:
        return 0.5 ** ((round_ - 1) * self.halvings // self.rounds)

    def trains_probes(self, round_: int) -> bool:
        """Whether the probes train alone before this round."""
        tau_changed = self.schedule == "epochs" and self.tau(round_) != self.tau(round_ - 1)
        return self.gamma > 0 and self.probe_epochs > 0 and (round_ == 1 or tau_changed)

    def validates(self, round_: int) -> bool:
        """Whether the masks that this round leaves compete for "best"."""
        every = 1 if self.schedule == "epochs" else max(1, self.steps // 10)
        return self.select == "best" and (round_ % every == 0 or round_ == self.rounds)


class FinetuneSettings(Settings):
    steps: int = Field(default=300, ge=1)
    """Steps, on batches drawn in proportion to the weights."""
    batch_size: int = Field(default=100, ge=2)
    """Samples in a step."""
    optimizer: Literal["sgd", "adam"] = "sgd"
    """SGD has momentum 0.9."""
    lr: float = Field(default=0.01, gt=0)
    """The first step's rate; it falls to zero along a cosine."""
    sampling_power: float = Field(default=1.0, ge=0, le=1)
    """Draw by the weights raised to this power. Below 1, rare samples are repeated less often."""
    logit_adjustment: float = Field(default=0.0, ge=0)
    """In the loss, add this times log P(label | bias) among the drawn samples to the logits."""
    contrast: float = Field(default=0.0, ge=0)
    """Weight of a loss that draws together the features of one label across bias values."""
    mix_statistics: float = Field(default=0.0, ge=0, le=1)
    """Share of the images that take on another's channel statistics after the first convolution."""
    group_lr: float = Field(default=1.0, gt=0, le=10)
    """For the goal `worst-group`: a move multiplies a group's weight by exp(this * its error)."""
