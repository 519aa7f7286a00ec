"""How often fine-tuning draws each group, and what the bias then still says about the label."""

from dataclasses import dataclass, replace

from torch import Tensor

from bise_pruning.samples.targets import CLASSES, Target
from bise_pruning.samples.weights import GroupWeights
from bise_pruning.settings import FinetuneSettings

# An empty group counts as this many samples, or its label would be ruled out for good.
EMPTY_GROUP = 0.5


@dataclass(frozen=True)
class Sampling:
    """Built from the counts of all the training data, so every holder has the same one."""

    counts: Tensor
    weights: GroupWeights
    offsets: Tensor  # [values of bias 1, ..., labels], added to the logits in the loss

    @classmethod
    def of(
        cls,
        counts: Tensor,
        weights: GroupWeights,
        settings: FinetuneSettings,
        target: Target = CLASSES,
    ) -> "Sampling":
        tempered = weights.table**settings.sampling_power
        drawn = counts.clamp(min=EMPTY_GROUP) * tempered
        offsets = settings.logit_adjustment * target.offsets(drawn)
        return cls(counts, replace(weights, table=tempered), offsets.movedim(0, -1))

    def emphasised(self, emphasis: Tensor) -> "Sampling":
        """With a factor on each group's weight. The offsets stay, or they would undo it."""
        return replace(self, weights=replace(self.weights, table=self.weights.table * emphasis))
