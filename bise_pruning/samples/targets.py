"""What a model's outputs are fitted to: classes, several yes-or-no labels, or a number.

A row has one answer, or one for each label. Each answer has a loss, is right or wrong, and has a
code: its place on the first axis of every table of groups.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

UNKNOWN = -1  # the code of an answer that the data does not give


class Target(ABC):
    """Each method returns [rows, answers] unless it says otherwise."""

    @abstractmethod
    def codes(self, labels: Tensor) -> Tensor: ...

    @abstractmethod
    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Zero for an unknown answer. It works under `torch.vmap`."""

    @abstractmethod
    def hits(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """False for an unknown answer."""

    @abstractmethod
    def guesses(self, outputs: Tensor) -> Tensor:
        """The codes that the outputs stand for."""

    def stand_in(self, outputs: Tensor) -> Tensor:
        """[rows, 1]: the one code that says most about a row, to serve as its bias value."""
        return self.guesses(outputs)

    def tables(self, counts: Tensor) -> Sequence[Tensor]:
        """A table of groups, cut into one for each answer."""
        return [counts]

    def shaped(self, outputs: Tensor) -> Tensor:
        """[rows, outputs], from what a model returns."""
        return outputs[:, None] if outputs.dim() == 1 else outputs

    def endings(self, outputs: Tensor) -> list[tuple[Tensor, bool]]:
        """What a model may return in place of its head's outputs, and if that is probabilities."""
        return [(outputs, False)]

    def from_probabilities(self, probabilities: Tensor) -> Tensor:
        return probabilities.logit(1e-7)

    def curvatures(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """[rows, outputs]: the loss's second derivative in each output, or a guess at it."""
        return torch.ones_like(outputs)

    def offsets(self, counts: Tensor) -> Tensor:
        """From [codes, ...] counts, the [outputs, ...] that would answer with those rates."""
        return counts.new_zeros(1, *counts.shape[1:])

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The batch's mean."""
        return self.losses(outputs, labels).mean()


class Classes(Target):
    """Labels are [rows] of class numbers, and there is a logit for each class."""

    def codes(self, labels: Tensor) -> Tensor:
        return labels[:, None]

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return -functional.log_softmax(outputs, 1).gather(1, labels[:, None])

    def hits(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.guesses(outputs) == labels[:, None]

    def guesses(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1, keepdim=True)

    def shaped(self, outputs: Tensor) -> Tensor:
        """A binary model's one logit z becomes (0, z), whose softmax is its sigmoid."""
        if outputs.shape[1:] not in ((), (1,)):
            return outputs
        return functional.pad(outputs.reshape(-1, 1), (1, 0))

    def endings(self, outputs: Tensor) -> list[tuple[Tensor, bool]]:
        forms = [(outputs, False), (outputs.sigmoid(), True)]
        if outputs.shape[1] > 1:
            forms += [(outputs.log_softmax(1), False), (outputs.softmax(1), True)]
        return forms

    def from_probabilities(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp(min=1e-30).log()

    def curvatures(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (chances := outputs.softmax(1)) * (1 - chances)

    def offsets(self, counts: Tensor) -> Tensor:
        return (counts / counts.sum(0)).log()

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, labels)


class Labels(Target):
    """Labels are [rows, labels] of 0, 1 and NaN. Label l has a logit, and the codes 2l, 2l + 1."""

    def codes(self, labels: Tensor) -> Tensor:
        return torch.where(labels.isnan(), UNKNOWN, self.guesses(labels - 0.5))

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        signs = (1 - 2 * labels).nan_to_num().to(outputs)
        return functional.softplus(signs * outputs) * signs.abs()

    def hits(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs > 0) == labels

    def guesses(self, outputs: Tensor) -> Tensor:
        return 2 * torch.arange(outputs.shape[1], device=outputs.device) + (outputs > 0)

    def stand_in(self, outputs: Tensor) -> Tensor:
        """The guess for the likeliest label. All guesses together would make too many groups."""
        return self.guesses(outputs).gather(1, outputs.argmax(1, keepdim=True))

    def tables(self, counts: Tensor) -> Sequence[Tensor]:
        return counts.split(2)

    def endings(self, outputs: Tensor) -> list[tuple[Tensor, bool]]:
        return [(outputs, False), (outputs.sigmoid(), True)]

    def curvatures(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return outputs.sigmoid() * (-outputs).sigmoid() * ~labels.isnan()

    def offsets(self, counts: Tensor) -> Tensor:
        return (counts[1::2] / counts[::2]).log()

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Summed over the labels, so that each is learnt as fast as it would be alone."""
        return self.losses(outputs, labels).sum(1).mean()


class Number(Target):
    """Labels are [rows] of numbers, and the one output is in their unit. A code is a band."""

    def __init__(self, edges: Sequence[float], spread: float = 1.0) -> None:
        """`spread` is the labels' standard deviation."""
        self.edges, self.spread = list(edges), spread

    def codes(self, labels: Tensor) -> Tensor:
        edges = labels.new_tensor(self.edges)
        return torch.bucketize(labels.contiguous(), edges, right=True)[:, None]

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return ((outputs - labels[:, None].to(outputs)) / self.spread).square() / 2

    def hits(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs - labels[:, None]).abs() < self.spread / 2

    def guesses(self, outputs: Tensor) -> Tensor:
        return self.codes(outputs[:, 0])


CLASSES = Classes()
