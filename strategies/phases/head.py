"""Fit a linear head from sums. It is the pooled fit, however unlike the clients are."""

import torch
from torch import Tensor

from fl_debias.algorithms.head import RIDGES, USUAL_RIDGE, Fit, with_head
from fl_debias.base.tensors import Tensors, snapshot
from fl_debias.debiasing.stages import Stage
from fl_debias.folders.checkpoints import Checkpoint, Checkpoints
from fl_debias.models.linear import centre
from fl_debias.models.split import SplitModel
from fl_debias.protocol.head import LENGTH_BINS, InputLengths, InputMoments, TryHeads
from strategies.session import Made, Session

EXCHANGES = 24
_SAY = 1 / 3  # with more, ridges grow strong where classes part cleanly, which favours shortcuts
_VALIDATION = "validation"  # in a checkpoint: the best heads' loss on those rows


def centred(session: Session, model: SplitModel, name: str = "centre") -> SplitModel:
    """The linear `model`, with features whose mean is 0 and whose variance averages 1."""
    checkpoints = Checkpoints(session.folder.checkpoints / name)
    if (found := checkpoints.latest()) is None:
        measure = _through_noise if session.config.privacy.is_private else _exactly
        checkpoints.save(found := Checkpoint(1, measure(session, model.head.in_features)))
    centre(model, found.state["mean"], found.state["directions"])
    return model


def _exactly(session: Session, size: int) -> Tensors:
    """Along the principal directions the features are uncorrelated, which `Fit` relies on."""
    sums = session.release(InputMoments(size=size), "centre", "Centring the features").sums
    mean, products = sums["inputs"] / sums["rows"], torch.zeros(size, size, dtype=torch.float64)
    products[tuple(torch.triu_indices(size, size))] = sums["products"] / sums["rows"]
    variances, directions = torch.linalg.eigh(products - mean.outer(mean), "U")
    scale = float(variances.mean().clamp(min=0).sqrt()) or 1.0
    return {"mean": mean, "directions": directions.T.flip(0) / scale}


def _through_noise(session: Session, size: int) -> Tensors:
    """Noise would drown the products, so only the mean and one scale are measured."""

    def usual_length(middle: Tensor) -> float:
        request = InputLengths(centre=middle)
        sums, variance, _ = session.release(request, "centre", "Measuring", share=0.1)
        counts = (sums["rows"] - 3 * variance["rows"] ** 0.5).clamp(min=0).cumsum(0)
        median = int(torch.searchsorted(counts, counts[-1] / 2)) if counts[-1] else None
        return size**0.5 if median is None else 2 ** ((median + 0.5 - LENGTH_BINS // 2) / 4)

    request = InputMoments(size=size, bound=1.2 * usual_length(torch.zeros(size)))
    sums = session.release(request, "centre", "Centring the features", share=0.8).sums
    mean = sums["inputs"] / sums["rows"].maximum(sums["inputs"].norm() / request.bound)
    scale = usual_length(mean.float()) / size**0.5
    return {"mean": mean, "directions": torch.eye(size, dtype=torch.float64) / scale}


def train(session: Session, stage: Stage, start: Made) -> Made:
    return fitted(session, "train", start, False, session.config.rounds)


def refit(session: Session, stage: Stage, start: Made) -> Made:
    """The head anew, so that it gains nothing from the bias."""
    return fitted(session, stage.name, start, True, EXCHANGES)


def fitted(session: Session, name: str, start: Made, balances: bool, exchanges: int) -> Made:
    """`start` with the head whose ridge does best on the validation rows.

    Those are few, so where the loss is a likelihood the training rows have a say too.
    """
    model, federation, head = snapshot(start.model), session.federation, start.model.head
    clients = session.debiasers if balances else session.members
    rows, free = federation.rows(clients), len(federation.schema.task.questions) / head.out_features
    ridges = RIDGES if rows.validation or free else torch.tensor([USUAL_RIDGE], dtype=torch.float64)

    def best_in(state: Tensors) -> Tensor:
        trained = _SAY * Fit(state, ridges).surprise(free) / rows.train if free else 0
        return (state[_VALIDATION] / max(1, rows.validation) + trained).argmin()

    def advance(now: Checkpoint, what: str) -> dict[str, float]:
        request = TryHeads(start.plan, model, now.state["trial"], balances, session.counts)
        sums, heard = federation.total(request, clients, what)
        if heard != now.notes.get("clients"):  # with other clients it is another loss
            now.state = {"trial": request.heads}
        fit = Fit(now.state, ridges)
        is_better, losses = fit.advance(sums.train, sums.weight), sums.validation["loss"]
        now.state[_VALIDATION] = losses.where(is_better, now.state.get(_VALIDATION, losses))
        now.notes |= {"clients": heard, "is_last": fit.is_settled}
        best = best_in(now.state)
        loss = float(sums.train["loss"][best]) / sums.weight
        return {"loss": loss, "ridge": float(ridges[best]), "clients": len(heard)}

    first = Checkpoint(0, Fit.start(ridges, head.out_features, head.in_features))
    state = session.run_rounds(name, exchanges, first, advance).state
    best, task, freedom = best_in(state), federation.schema.task, None
    if task.is_yes_or_no:
        freedom = Fit(state, ridges).freedom(free)[best, -len(task.questions) :].clone()
    return Made(with_head(start.model, state["heads"][best]), start.plan, freedom=freedom)
