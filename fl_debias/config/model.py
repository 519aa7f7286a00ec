"""Every setting of an experiment."""

from typing import Annotated, Literal

from pydantic import Field

from fl_debias.algorithms.calibration import CalibrationSettings
from fl_debias.algorithms.dbe import DbeSettings
from fl_debias.algorithms.recipe import TrainSettings
from fl_debias.algorithms.registry import AlgorithmSettings
from fl_debias.base.settings import AbsolutePath, Listed, Settings
from fl_debias.data.settings import BENCHMARKS, DataSettings, PartitionSettings
from fl_debias.data.sources import MAX_CLIENTS
from fl_debias.debiasing.settings import BiseSettings
from fl_debias.models.build import ModelSettings
from fl_debias.models.decision import DecisionSettings
from fl_debias.protocol.privacy import PrivacySettings
from fl_debias.scores.choice import Goal

# These steer the machinery, and may differ from one sitting of a run to the next.
OPERATIONAL = ("engine", "workers", "gpu_share", "device", "timeout", "quorum", "coordinator")
# What a run records for itself. Each stands for its section too, and no user sets it.
STATE = (
    "data.in_memory",
    "data.columns",
    "train.past_rates",
    "data.all_test",
    "data.as_held",
    "data.parsing",
    "data.backbone",
)


def is_state(key: str) -> bool:
    return f"{key}.".startswith(tuple(f"{name}." for name in STATE))


class Config(Settings):
    preset: str | None = None
    """In a file: the preset to start from."""
    seed: int = Field(default=0, ge=0)
    """Fixes the data, the partition, the initial weights and every batch."""
    rounds: int = Field(default=20, ge=0, le=1_000_000)
    """Training rounds. With 0, the model that was passed in is the global model."""
    clients: int | None = Field(default=None, ge=1, le=MAX_CLIENTS)
    """By default as many as the data or the partition file names, or else 5."""
    participation: float = Field(default=1.0, gt=0, le=1)
    """Share of the clients that each training round samples."""
    late_clients: int = Field(default=0, ge=0)
    """The last so many clients join only after training, and calibrate an offset alone."""
    goal: Goal | None = None
    """What debiasing, the choice of stage and every decision rule aim at. By default `balanced`,
    but the global model gives its likeliest answer unless a class is rare, or seldom found."""
    thresholds: bool = False
    """For two classes, add the stage `thresholded`: a decision offset for each bias value, which
    must then be known when predicting."""
    suspects: bool = True
    """Where your data names no bias, look for shortcuts. If the site is one, BISE removes it."""
    evaluate_every: int = Field(default=1, ge=1)
    """Rounds between points on the learning curves."""
    analysis: bool = True
    """Measure MDL and draw t-SNE of the features, in simulation."""
    tensorboard: bool = False
    """Also log the metrics to the run's tensorboard folder. Needs the `tensorboard` extra."""
    quorum: float = Field(default=1.0, gt=0, le=1)
    """Share of the clients asked that must give a usable reply, or the run fails. On real sites
    the default is 0.5."""
    timeout: float | None = Field(default=None, gt=0)
    """Seconds to wait for a client's reply; by default without limit, or 1800 on real sites."""
    engine: Literal["flower", "inline"] = "flower"
    """Simulate through Flower and Ray, or in this process. The weights are the same."""
    workers: int | None = Field(default=None, ge=1)
    """Clients simulated at once. By default one for each core, or as many as fit on the GPUs."""
    gpu_share: float | None = Field(default=None, ge=0.01, le=1)
    """The share of a GPU that a client gets. By default it follows from the model's memory."""
    threads: int = Field(default=1, ge=1)
    """Threads of each worker. Unlike `workers`, this changes results in their last bits."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` uses GPUs where there are any."""
    coordinator: AbsolutePath | None = None
    """A coordinator's folder: run on its real sites, and not in simulation."""
    sites: Annotated[list[str], Listed] = []
    """The sites that take part; by default all that are registered."""

    data: DataSettings = DataSettings()
    partition: PartitionSettings = PartitionSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    algorithm: AlgorithmSettings = AlgorithmSettings()
    dbe: DbeSettings = DbeSettings()
    calibration: CalibrationSettings = CalibrationSettings()
    bise: BiseSettings = BiseSettings()
    decision: DecisionSettings = DecisionSettings()
    privacy: PrivacySettings = PrivacySettings()

    @property
    def is_deployed(self) -> bool:
        return bool(self.coordinator or self.sites)

    @property
    def fits_head(self) -> bool:
        """Whether the model is a head that comes from exact sums, and not from local steps."""
        is_plain = self.algorithm.name == "fedavg" and not self.privacy.is_private
        return self.model.name == "linear" and is_plain and not self.model.unfreeze

    @property
    def has_prbm(self) -> bool:
        return self.dbe.enabled and self.dbe.prbm

    @property
    def calibrates(self) -> bool:
        return self.has_prbm if self.calibration.enabled is None else self.calibration.enabled

    @property
    def debiases(self) -> bool:
        if self.bise.enabled is None:
            return self.data.has_bias_labels and self.algorithm.kind.has_global_model
        return self.bise.enabled

    @property
    def seeks_suspects(self) -> bool:
        is_wanted = self.suspects and (self.data.name not in BENCHMARKS or self.bise.enabled)
        is_possible = self.algorithm.kind.has_global_model and not self.privacy.is_private
        return bool(is_wanted and is_possible and not self.data.has_bias_labels)

    @property
    def finds_bias(self) -> bool:
        """Whether BISE is asked for, and takes the first suspect as the bias."""
        is_federated = self.bise.where == "federated"
        return self.debiases and self.seeks_suspects and self.bise.bias_labels and is_federated

    @property
    def may_take_site(self) -> bool:
        """Whether BISE runs unasked if the site proves to be a shortcut."""
        has_sites = self.is_deployed or self.data.client or self.partition.kind == "file"
        is_open = self.bise.enabled is None and self.bise.where == "federated"
        return bool(self.seeks_suspects and is_open and has_sites)

    @property
    def infers_bias(self) -> bool:
        return not (self.bise.bias_labels and self.data.has_bias_labels)
