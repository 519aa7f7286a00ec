"""A linear head from sums: the inputs' moments, and then the loss of some trial heads."""

from dataclasses import dataclass

from torch import Tensor

from bise_pruning.graph.structure import Plan
from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Schema
from fl_debias.protocol.releases import Release
from fl_debias.protocol.requests import BadReply, Request, Sizes
from fl_debias.protocol.sums import Number, Numbers, Sum, zeros

LENGTH_BINS = 160  # of a quarter of an octave each, on both sides of 1


@dataclass(frozen=True, kw_only=True)
class InputLengths(Release):
    """How far the model's inputs lie from a centre, as a histogram."""

    centre: Tensor

    def parts(self, schema: Schema) -> Tensors:
        return {"rows": zeros(LENGTH_BINS)}


@dataclass(frozen=True, kw_only=True)
class InputMoments(Release):
    """The sum of the model's inputs, and without noise also those of their products."""

    size: int
    bound: float = 1.0  # with noise, each row is cut to this length

    def parts(self, schema: Schema) -> Tensors:
        products = {} if self.noise else {"products": zeros(self.size * (self.size + 1) // 2)}
        return {"rows": zeros(), "inputs": zeros(self.size)} | products

    def gain(self, part: str) -> float:
        return 0.1**0.5 if part == "rows" else 0.9**0.5 / self.bound


@dataclass(frozen=True)
class HeadSums(Sum):
    train: Numbers  # for each head: its loss, gradient and curvature
    validation: Numbers  # its loss
    weight: Number = 0.0  # of the training rows


@dataclass(frozen=True)
class TryHeads(Request[HeadSums]):
    """The summed loss of several heads on the model's features, with its derivatives."""

    plan: Plan
    model: Tensors
    heads: Tensor
    balances: bool  # whether the heads are kept from using the bias
    counts: Tensor  # of all the clients, by group

    def layout(self, schema: Schema) -> HeadSums:
        loss = {"loss": zeros(len(self.heads))}
        return HeadSums(loss | {"gradient": self.heads, "curvature": self.heads}, loss)

    def check(self, sums: HeadSums, sizes: Sizes) -> None:
        losses = sums.train["loss"], sums.train["curvature"], sums.validation["loss"]
        if sums.weight <= 0 or any((own < 0).any() for own in losses):
            raise BadReply("its losses are impossible.")
