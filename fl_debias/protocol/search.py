"""The mask search: a request for each thing that `bise_pruning.search` needs of a source."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from bise_pruning.graph.mending import moments_size
from bise_pruning.graph.structure import Structure
from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Schema
from fl_debias.protocol.requests import BadReply, Request, Sizes, require_share
from fl_debias.protocol.sums import Changes, Number, Numbers, Sum, zeros


@dataclass(frozen=True)
class Searching:
    """What every request of the search carries."""

    incidental: ClassVar[tuple[str, ...]] = ("model", "structure")

    round: int
    masks: Tensors
    counts: Tensor  # of all the clients; each works out its own weight from these
    # The model never changes, so it is sent once. After that, its digest names it.
    digest: str
    model: Tensors
    structure: Structure | None


@dataclass(frozen=True)
class MaskSums(Sum):
    values: Numbers  # times the share
    loss: Number = 0.0  # likewise
    share: Number = 0.0

    def mean(self, like: Tensors) -> Tensors:
        means = {name: total / self.share for name, total in self.values.items()}
        return {
            k: (v if like[k].is_floating_point() else v.round()).to(like[k])
            for k, v in means.items()
        }


@dataclass(frozen=True)
class _ForMasks(Searching, Request[MaskSums]):
    wanted: list[str]  # entries of `masks`

    def layout(self, schema: Schema) -> MaskSums:
        return MaskSums({name: self.masks[name] for name in self.wanted})

    def check(self, sums: MaskSums, sizes: Sizes) -> None:
        require_share(sums.share)


class TrainProbes(_ForMasks):
    """The probes after training on each client."""


class MaskGradient(_ForMasks):
    """The gradients of each client's part of one batch."""


class MaskSaliency(_ForMasks):
    """In the place of the logits: how much the outputs of some rows depend on each unit."""


class MaskEpoch(_ForMasks):
    """The masks and probes after each client's pass over its data."""


@dataclass(frozen=True)
class HitSums(Sum):
    hits: Number = 0.0
    total: Number = 0.0


class ValidateMasks(Searching, Request[HitSums]):
    """The weight of the validation rows that the masks get right, and of all."""

    def layout(self, schema: Schema) -> HitSums:
        return HitSums()

    def check(self, sums: HitSums, sizes: Sizes) -> None:
        if not 0 <= sums.hits <= sums.total * (1 + 1e-5) or (sums.total > 0) != (
            sizes.validation > 0
        ):
            raise BadReply("its validation counts are impossible.")


@dataclass(frozen=True)
class MomentSums(Sum):
    layers: Changes  # times the client's share


@dataclass(frozen=True)
class LayerMoments(Request[MomentSums]):
    """The mean products of some layers' inputs, from which a cut backbone is mended."""

    model: Tensors
    counts: Tensor
    inputs: dict[str, int]  # how many each layer has

    def layout(self, schema: Schema) -> MomentSums:
        return MomentSums({name: zeros(moments_size(size)) for name, size in self.inputs.items()})

    def check(self, sums: MomentSums, sizes: Sizes) -> None:
        if any(own[-1] <= 0 for own in sums.layers.values()):
            raise BadReply("its moments are of no rows.")
