"""The mask search on noised gradients. The schedule is the usual one."""

from functools import partial

import torch
from torch import Tensor

from bise_pruning.graph.structure import Structure
from bise_pruning.samples.weights import GroupWeights
from bise_pruning.search.masks import Masks
from bise_pruning.search.objective import information_of
from fl_debias.base.tensors import section
from fl_debias.debiasing.stages import PRUNED, Stage
from fl_debias.models.split import SplitModel
from fl_debias.protocol.private.releases import LARGEST_LOSS, NoisyMaskGradient
from strategies.phases import search
from strategies.phases.private.draws import Draw
from strategies.session import Made, Session

_MEMORY = 0.8  # of the joint tables, from one step to the next


def prune(session: Session, stage: Stage, start: Made) -> Made:
    return search.prune(session, stage, start, NoisySource)


class NoisySource(search.FederatedSource):
    def __init__(
        self, session: Session, model: SplitModel, structure: Structure, masks: Masks
    ) -> None:
        super().__init__(session, model, structure, masks)
        weights = GroupWeights.of_any(
            session.counts, masks.settings.weighting, session.federation.schema.task
        )
        self._draw = Draw.of(session, PRUNED, weights.table)
        self._biases = range(len(masks.probes) if masks.settings.gamma else 0)
        for at in self._biases:  # as buffers they are in every checkpoint
            values = session.counts.shape[1 + at]
            masks.register_buffer(f"joint{at}", torch.zeros(values, values))

    def train_probes(self, round_: int) -> None:
        """They train only along with the masks, which costs no further release."""

    def gradient(self, round_: int) -> float:
        masks, rows = self.masks, self._draw.rows
        slopes = {str(at): self._slopes(masks.get_buffer(f"joint{at}")) for at in self._biases}
        kind = partial(NoisyMaskGradient, slopes=slopes, **self._draw.fields)
        request = self.request(kind, round_)
        sums = request.unscaled(self.total(request, round_))

        tau, clip = masks.settings.tau(round_), self.session.config.train.clip or 1
        chances = torch.sigmoid(masks.logits.detach() / tau)
        masks.logits.grad = sums["gates"].float() * clip / rows * chances * (1 - chances) / tau
        for name, own in section("probe", sums).items():
            masks.get_parameter(name).grad = own.float() / rows
        for at, own in section("joint", sums).items():
            masks.get_buffer(f"joint{at}").lerp_(own.float() / rows, 1 - _MEMORY)
        return max(0.0, float(sums["loss"]) * LARGEST_LOSS / rows)

    def _slopes(self, joint: Tensor) -> Tensor:
        """What a row's guesses add to the mutual information. Noise is floored away."""
        floor = max(self._draw.noise / self._draw.rows, 0.1 * float(joint.abs().mean()))
        joint = joint.clamp(min=0) + floor
        shares = (joint / joint.sum()).requires_grad_()
        (slopes,) = torch.autograd.grad(information_of(shares), shares)
        return self.masks.settings.gamma * slopes / joint.sum().clamp(min=0.5)
