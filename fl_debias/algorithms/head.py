"""A linear head with a ridge, fitted from sums over the rows. Several ridges are fitted at once.

Heads are [ridges, outputs, features + 1], with the intercept last. Each minimises the summed loss
plus half its ridge times its squared weights, as scikit-learn does with C = 1 / ridge.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from bise_pruning.samples.targets import Target
from fl_debias.base.tensors import Tensors
from fl_debias.models.split import SplitModel

RIDGES = 4.0 ** torch.arange(7, -2, -1, dtype=torch.float64)  # for features of variance 1
USUAL_RIDGE = 64.0  # where there is nothing to choose by
_INTERCEPT_RIDGE = 1e-3  # keeps the logit of an absent class finite
_MEMORY = 12
_LONGEST_STEP = 4.0  # in the outputs' unit, as a root mean square over the rows
_SETTLED, _NEARLY = 1e-7, 1e-2  # of the loss, that a further step would still gain
_ROWS_AT_ONCE = 2048
_OWN_STEPS = 20


@dataclass(frozen=True)
class Rows:
    """One holder's rows, as the head sees them."""

    features: Tensor
    labels: Tensor
    target: Target
    weights: Tensor  # [rows, answers]
    offsets: Tensor  # [rows, outputs], added to the outputs in the loss

    def __len__(self) -> int:
        return len(self.labels)

    def outputs(self, head: Tensor) -> Tensor:
        """Of one head, without the offsets."""
        return functional.linear(self.features.double(), head[:, :-1], head[:, -1])

    def losses(self, heads: Tensor) -> Tensor:
        """[ridges, rows]."""
        parts = [self._losses(outputs, at) for at, _, outputs in self._outputs(heads)]
        return torch.cat([heads.new_zeros(len(heads), 0), *parts], 1)

    def sums(self, heads: Tensor) -> Tensors:
        """Each head's loss, with its gradient and the diagonal of its Hessian."""
        loss = heads.new_zeros(len(heads))
        gradient, curvature = torch.zeros_like(heads), torch.zeros_like(heads)
        for at, features, outputs in self._outputs(heads):
            with torch.enable_grad():
                losses = self._losses(outputs.requires_grad_(), at)
                (slopes,) = torch.autograd.grad(losses.sum(), outputs)
            bends = [self.target.curvatures(own, self.labels[at]) for own in outputs.detach()]
            loss += losses.detach().sum(1)
            gradient += slopes.mT @ features
            curvature += (torch.stack(bends) * self.weights[at]).mT @ features.square()
        return {"loss": loss, "gradient": gradient, "curvature": curvature}

    def _outputs(self, heads: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            at = slice(start, start + _ROWS_AT_ONCE)
            features = functional.pad(self.features[at].double(), (0, 1), value=1)
            yield at, features, (heads @ features.T).mT + self.offsets[at]

    def _losses(self, outputs: Tensor, at: slice) -> Tensor:
        each = torch.stack([self.target.losses(own, self.labels[at]) for own in outputs])
        return (each * self.weights[at]).sum(2)


class Fit:
    """L-BFGS, whose first guess at the Hessian is its diagonal. That suits uncorrelated features.

    SciPy's minimisers call the loss themselves, so they could neither share one exchange among
    the ridges nor go on from a checkpoint. All that this one knows is in `state`.
    """

    def __init__(self, state: Tensors, ridges: Tensor, intercept: float = _INTERCEPT_RIDGE) -> None:
        self.state = state
        self._penalty = ridges[:, None, None].repeat(1, 1, state["trial"].shape[2])
        self._penalty[..., -1] = intercept

    @staticmethod
    def start(ridges: Tensor, outputs: int, features: int) -> Tensors:
        heads = torch.zeros(len(ridges), outputs, features + 1, dtype=torch.float64)
        return {"trial": heads}

    @property
    def trial(self) -> Tensor:
        """The heads whose sums are wanted next."""
        return self.state["trial"]

    @property
    def heads(self) -> Tensor:
        """The best so far."""
        return self.state["heads"]

    @property
    def is_settled(self) -> bool:
        return bool(self._is_within(_SETTLED).all())

    def surprise(self, free: float) -> Tensor:
        """The labels' negative log-likelihood under each ridge as a prior, by Laplace's method.

        Unlike the loss, it charges for overfitting. `free` is the share of outputs that matter.
        """
        return self.state["loss"] + free * self._sharpness(free).log1p().sum((1, 2)) / 2

    def freedom(self, free: float) -> Tensor:
        """[ridges, outputs]: the effective number of weights; none for a fit that stopped early."""
        sharpness = self._sharpness(free)
        return (sharpness / (1 + sharpness)).sum(2) * self._is_within(_NEARLY)[:, None]

    def _sharpness(self, free: float) -> Tensor:
        """How firmly the rows hold each weight, beside the ridge."""
        return (self.state["curvature"] / self._penalty - 1)[..., :-1] / free

    def _is_within(self, share: float) -> Tensor:
        return _dot(self.state["gradient"], self.heads - self.trial) <= share * self.state["loss"]

    def advance(self, sums: Tensors, weight: float) -> Tensor:
        """Take the sums for `trial`, over rows of so much weight. Returns which were better."""
        state, trial = self.state, self.trial
        found = {
            "heads": trial,
            "loss": sums["loss"] + _dot(self._penalty * trial, trial) / 2,
            "gradient": sums["gradient"] + self._penalty * trial,
            "curvature": sums["curvature"] + self._penalty,
        }
        if "heads" not in state:
            none = trial.new_zeros(0, *trial.shape)
            state |= found | {
                "moves": none,
                "turns": none.clone(),
                "length": torch.ones(len(trial)),
            }
        else:
            for name, of in (("moves", "heads"), ("turns", "gradient")):
                state[name] = torch.cat([state[name], (found[of] - state[of])[None]])[-_MEMORY:]
        is_better = found["loss"] <= state["loss"]
        for name, own in found.items():
            state[name] = torch.where(is_better.view(-1, *[1] * (own.dim() - 1)), own, state[name])
        state["length"] = torch.where(is_better, 1, state["length"] / 2)
        step = self._direction()
        reach = (_dot(step, step * state["curvature"]) / weight).sqrt()
        length = state["length"] / (reach / _LONGEST_STEP).clamp(min=1)
        state["trial"] = self.heads - length[:, None, None] * step
        return is_better

    def _direction(self) -> Tensor:
        step, pairs = self.state["gradient"], []
        for move, turn in zip(
            self.state["moves"].flip(0), self.state["turns"].flip(0), strict=True
        ):
            inverse = torch.where((bend := _dot(move, turn)) > 1e-300, 1 / bend, 0)[:, None, None]
            part = inverse * _dot(move, step)[:, None, None]
            step = step - part * turn
            pairs.append((move, turn, inverse, part))
        step = step / self.state["curvature"]
        if pairs:
            move, turn, *_ = pairs[0]
            scale = _dot(move, turn) / _dot(turn, turn / self.state["curvature"])
            step = step * scale.nan_to_num(1, 1, 1).clamp(1e-3, 1e3)[:, None, None]
        for move, turn, inverse, part in reversed(pairs):
            step = step + (part - inverse * _dot(turn, step)[:, None, None]) * move
        return step


def fit(rows: Rows, ridges: Tensor, intercept: float = _INTERCEPT_RIDGE) -> Tensor:
    """The heads, where one holder has all the rows."""
    start = Fit.start(ridges, rows.offsets.shape[1], rows.features.shape[1])
    descent = Fit(start, ridges, intercept)
    for _ in range(_OWN_STEPS):
        descent.advance(rows.sums(descent.trial), float(rows.weights.sum()))
        if descent.is_settled:
            break
    return descent.heads


def head_of(model: SplitModel) -> Tensor:
    return torch.column_stack([model.head.weight, model.head.bias]).detach().cpu().double()


def with_head(model: SplitModel, head: Tensor) -> SplitModel:
    """A copy of `model` whose head is one of those above."""
    model = copy.deepcopy(model)
    weights = {"weight": head[:, :-1], "bias": head[:, -1]}
    model.head.load_state_dict({name: weights[name] for name in model.head.state_dict()})
    return model


def _dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum((1, 2))
