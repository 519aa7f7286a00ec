"""A client's part in federated BISE. PRBM is not used: all this serves the global model."""

from functools import lru_cache
from pathlib import Path

from bise_pruning.finetune import finetune
from bise_pruning.gates import GatedModel
from bise_pruning.identify import predicted_biases
from bise_pruning.local import LocalSource
from bise_pruning.masks import Masks
from bise_pruning.structure import Structure
from bise_pruning.surgery import cut
from bise_pruning.weights import GroupWeights, count_groups
from clients.node.client import Client, Run
from fl_debias.base import seeds, storage
from fl_debias.base.errors import RunError
from fl_debias.base.tensors import snapshot
from fl_debias.data.dataset import ClientData
from fl_debias.data.inputs.augment import augmented
from fl_debias.debiasing.settings import prepare_retraining
from fl_debias.protocol.wire import Packet

_INFERRED_BIAS = "inferred-bias.safetensors"


def debiasing_data(client: Client) -> ClientData:
    if not client.config.infers_bias:
        return client.data
    inferred, _ = storage.read_tensors(client.folder / _INFERRED_BIAS)
    return client.data.with_biases(inferred["train"], inferred["validation"])


def infer_bias(client: Client, request: Packet) -> Packet:
    """Keep the identifier's predictions as bias labels, and report only their counts."""
    identifier, data = client.run.skeleton.eval(), client.data
    identifier.load_state_dict(request.sections["model"])
    inferred = {
        "train": predicted_biases(identifier, data.train),
        "validation": predicted_biases(identifier, data.validation),
    }
    storage.write_tensors(client.folder / _INFERRED_BIAS, inferred)
    classes = len(client.run.schema.labels)
    counts = count_groups(data.train.labels, inferred["train"], (classes, classes))
    return Packet(sections={"counts": {"train": counts}})


def search(client: Client, request: Packet) -> Packet:
    """One exchange of the mask search; `task` says which part of it."""
    fields, settings, data = request.fields, client.config.bise, debiasing_data(client)
    counts = request.sections["groups"]["counts"]
    gated = _frozen_model(client.run, request)
    masks = Masks(gated.structure.units, gated.feature_size, counts.shape[1:], settings)
    masks.load_state_dict(request.sections["masks"], strict=False)
    weights = GroupWeights.from_counts(counts, settings.weighting)
    local = LocalSource(
        gated,
        masks.to(gated.device),
        augmented(data.train, settings.augment),
        weights,
        data.validation,
    )

    task, round_ = fields["task"], fields["round"]
    with seeds.seeded(client.config.seed, client.name, round_, task):
        if task == "validate":
            hits, total = local.weighted_hits()
            return Packet({"hits": hits, "total": total})
        if task == "probes":
            local.train_probes(round_)
            return Packet(sections={"masks": snapshot(masks)})
        if task == "epoch":
            loss = local.epoch(round_)
            return Packet({"loss": loss}, {"masks": snapshot(masks)})
        loss = local.gradient(round_, fields["batch_size"])
    gradients = {name: p.grad for name, p in masks.named_parameters() if p.grad is not None}
    return Packet({"loss": loss}, {"masks": gradients})


def retrain(client: Client, request: Packet) -> Packet:
    """A round of fine-tuning, or of a baseline that retrains."""
    fields, train = request.fields, debiasing_data(client).train
    name, round_, bise = fields["name"], fields["round"], client.config.bise
    model = cut(client.run.skeleton, fields["plan"]).placed(client.run.device)
    model.load_state_dict(request.sections["model"])
    trained = prepare_retraining(model, name)
    weights = GroupWeights.from_counts(request.sections["groups"]["counts"], bise.weighting)
    recipe = bise.retraining(name).model_copy(update={"batch_size": fields["batch_size"]})
    with seeds.seeded(client.config.seed, client.name, round_, name):
        samples, chances = augmented(train, recipe.augment), weights.of(train.labels, train.biases)
        loss = finetune(model, samples, chances, recipe, recipe.steps_of(round_))
    return Packet(
        {"loss": loss}, {"model": {k: v for k, v in snapshot(model).items() if k in trained}}
    )


def _frozen_model(run: Run, request: Packet) -> GatedModel:
    """The model never changes during the search, so it is sent once and kept on disk."""
    path = run.state_root / f"frozen.{storage.file_name(request.fields['digest'])}.safetensors"
    if "model" in request.sections and not path.exists():
        for stale in run.state_root.glob("frozen.*"):
            if stale != path:
                stale.unlink(missing_ok=True)
        storage.write_tensors(path, request.sections["model"], request.fields["structure"])
    if not path.exists():
        raise RunError("its copy of the frozen model is gone.")
    return _gated(run, path)


@lru_cache(maxsize=1)
def _gated(run: Run, path: Path) -> GatedModel:
    weights, structure = storage.read_tensors(path)
    run.skeleton.load_state_dict(weights)
    return GatedModel(run.skeleton, Structure.from_dict(structure))
