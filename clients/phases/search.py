"""A client's part in the mask search. PRBM is not used: all this serves the global model."""

from dataclasses import asdict

import torch

from bise_pruning.graph.gates import GatedModel
from bise_pruning.graph.structure import Structure
from bise_pruning.search.local import LocalSource
from bise_pruning.search.masks import Masks
from clients.node.client import Client, Run
from clients.phases.groups import Groups
from fl_debias.base import storage
from fl_debias.base.errors import RunError
from fl_debias.base.tensors import Tensors
from fl_debias.data.inputs.augment import augmented
from fl_debias.protocol.search import (
    HitSums,
    MaskEpoch,
    MaskGradient,
    MaskSums,
    Searching,
    TrainProbes,
    ValidateMasks,
)


def train_probes(client: Client, request: TrainProbes) -> MaskSums:
    source, groups = _source(client, request)
    with client.seeded(request.round, "probes"):
        source.train_probes(request.round)
    return _weighted(source.masks.state_dict(), request.wanted, 0.0, source, groups)


def gradient(client: Client, request: MaskGradient) -> MaskSums:
    source, groups = _source(client, request)
    with client.seeded(request.round, "gradient"):
        loss = source.gradient(request.round, groups.batch_size(source.settings.batch_size))
    learnt = source.masks.named_parameters()
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in learnt}
    return _weighted(gradients, request.wanted, loss, source, groups)


def epoch(client: Client, request: MaskEpoch) -> MaskSums:
    source, groups = _source(client, request)
    with client.seeded(request.round, "epoch"):
        loss = source.epoch(request.round)
    return _weighted(source.masks.state_dict(), request.wanted, loss, source, groups)


def validate(client: Client, request: ValidateMasks) -> HitSums:
    return HitSums(*_source(client, request)[0].weighted_hits())


def _weighted(
    values: Tensors, wanted: list[str], loss: float, source: LocalSource, groups: Groups
) -> MaskSums:
    """By this client's share of the central loss.

    Rows drawn by weight stand for the client's weight. In an epoch the loss is already weighted,
    so there its rows count.
    """
    is_drawn = source.settings.schedule == "sampled"
    share = groups.share_of_weight if is_drawn else groups.share_of_rows
    return MaskSums({name: values[name].double() * share for name in wanted}, loss * share, share)


def _source(client: Client, request: Searching) -> tuple[LocalSource, Groups]:
    settings, groups, gated = (
        client.config.bise,
        Groups(client, request.counts),
        frozen_model(client.run, request),
    )
    masks = Masks(gated.structure.units, gated.feature_size, request.counts.shape[1:], settings)
    masks.load_state_dict(request.masks)
    train, validation = augmented(groups.data.train, settings.augment), groups.data.validation
    masks, rows = masks.to(gated.device), round(len(train) / groups.share_of_rows)
    return LocalSource(gated, masks, train, groups.weights, validation, rows), groups


def frozen_model(run: Run, request: Searching) -> GatedModel:
    """It is kept on disk, for a node that restarts or has not yet been asked."""
    path = run.state_root / f"frozen.{storage.file_name(request.digest)}.safetensors"
    if request.structure and not path.exists():
        for stale in set(run.state_root.glob("frozen.*")) - {path}:
            stale.unlink(missing_ok=True)
        storage.write_tensors(path, request.model, asdict(request.structure))
    if request.digest not in run.gated:
        if not path.exists():
            raise RunError("its copy of the frozen model is gone.")
        weights, structure = storage.read_tensors(path)
        run.skeleton.load_state_dict(weights)
        run.gated = {request.digest: GatedModel(run.skeleton, Structure.from_dict(structure))}
    return run.gated[request.digest]
