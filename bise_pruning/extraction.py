"""BISE from start to end, for a model and a data set in one place."""

import copy
from dataclasses import dataclass
from os import PathLike
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from bise_pruning import storage
from bise_pruning.analysis import find_structure
from bise_pruning.calling import device_of, logits_of
from bise_pruning.cost import count_macs, count_parameters
from bise_pruning.errors import BiseError
from bise_pruning.finetune import finetune as run_finetuning
from bise_pruning.gates import GatedModel
from bise_pruning.identify import predicted_biases, train_identifier
from bise_pruning.local import LocalSource
from bise_pruning.masks import Masks
from bise_pruning.samples import Samples
from bise_pruning.search import search
from bise_pruning.settings import FinetuneSettings, SearchSettings
from bise_pruning.structure import Plan
from bise_pruning.surgery import remove
from bise_pruning.weights import GroupWeights, count_groups


@dataclass(frozen=True)
class Extraction:
    model: nn.Module  # the result: fine-tuned if that was asked for, else `pruned`
    pruned: nn.Module  # every weight in it is one of the original's
    masks: dict[str, Tensor]  # group -> which units stay
    left_whole: dict[str, str]  # layer -> why it could not be pruned
    plan: Plan
    parameters: tuple[int, int]  # before, after
    macs: tuple[int, int]
    samples_processed: int  # by the search

    @property
    def sparsity(self) -> float:
        return 1 - self.parameters[1] / self.parameters[0]

    def save(self, path: str | PathLike[str]) -> None:
        """Write `model` for `bise_pruning.load`."""
        storage.save(self.model, self.plan, path)


def extract(
    model: nn.Module,
    dataset: Any,
    head: str | None = None,
    *,
    validation: Any = None,
    settings: SearchSettings | None = None,
    finetune: FinetuneSettings | bool = False,
    identifier: nn.Module | None = None,
    seed: int = 0,
    **changes: Any,
) -> Extraction:
    """Find a smaller, less biased network inside `model`, which is left as it is.

    `dataset` yields (x, label, bias), with several bias values if there are several biases.
    If it yields (x, label), the predictions of `identifier` stand in for the bias; by default
    that is a fresh copy of the model, trained for one epoch. `changes` are fields of
    `SearchSettings`, such as `steps=600`. With `validation`, the best masks on it are kept.
    """
    settings = _settle(settings, changes, has_validation=validation is not None)
    model = copy.deepcopy(model).eval()
    with torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(seed)
        splits = [Samples.from_dataset(d) for d in (dataset, validation) if d is not None]
        structure = find_structure(model, splits[0].example(torch.device("cpu")), head)
        example = splits[0].example(device_of(model))
        classes = _check_labels(logits_of(model, example), splits)
        if splits[0].biases.shape[1] == 0:
            if identifier is None:
                identifier = train_identifier(model, splits[0])
            identifier = copy.deepcopy(identifier).eval()
            splits = [s.with_biases(predicted_biases(identifier, s)) for s in splits]
        (train, *held_out), bias_sizes = _number_biases(splits)
        counts = count_groups(train.labels, train.biases, (classes, *bias_sizes))
        weights = GroupWeights.from_counts(counts, settings.weighting)

        gated = GatedModel(model, structure)
        masks = Masks(structure.units, gated.feature_size, bias_sizes, settings).to(gated.device)
        source = LocalSource(gated, masks, train, weights, *held_out)
        for _ in search(source):
            pass
        mask = structure.mask(masks.chosen)
        result = pruned = remove(model, structure, mask, example)
        if finetune:
            result = copy.deepcopy(pruned).requires_grad_(True)
            tuning = FinetuneSettings() if finetune is True else finetune
            run_finetuning(result, train, source.sample_weights, tuning)

    return Extraction(
        model=result,
        pruned=pruned,
        masks=structure.split(mask),
        left_whole=structure.left_whole,
        plan=structure.plan(mask),
        parameters=(count_parameters(model), count_parameters(pruned)),
        macs=(count_macs(model, example), count_macs(pruned, example)),
        samples_processed=source.samples_processed,
    )


def _settle(
    settings: SearchSettings | None, changes: dict[str, Any], has_validation: bool
) -> SearchSettings:
    given = (settings.model_dump(exclude_unset=True) if settings else {}) | changes
    try:
        settled = SearchSettings.model_validate(
            {"select": "best" if has_validation else "last"} | given
        )
    except ValidationError as error:
        problem = error.errors()[0]
        raise BiseError(f"The setting '{problem['loc'][0]}': {problem['msg']}.") from None
    if settled.select == "best" and not has_validation:
        raise BiseError("select='best' needs validation data: pass validation=...")
    unused = "epochs" if settled.schedule == "sampled" else "steps"
    if unused in changes:
        raise BiseError(f"'{unused}' has no effect with schedule='{settled.schedule}'.")
    return settled


def _check_labels(logits: Tensor, splits: list[Samples]) -> int:
    if logits.dim() != 2 or logits.shape[1] < 2:
        raise BiseError(
            f"The model must return [batch, classes] logits for two classes or more, "
            f"but their shape is {list(logits.shape)}."
        )
    classes = logits.shape[1]
    for samples in splits:
        for index in ((samples.labels < 0) | (samples.labels >= classes)).nonzero()[:1, 0]:
            raise BiseError(
                f"Sample {int(index)} has the label {int(samples.labels[index])}, which is out of "
                f"range: the model has {classes} classes, 0 to {classes - 1}."
            )
    return classes


def _number_biases(splits: list[Samples]) -> tuple[list[Samples], list[int]]:
    """Renumber each bias's values from 0, whatever codes the caller uses."""
    if len({samples.biases.shape[1] for samples in splits}) > 1:
        raise BiseError("The training and validation data differ in their number of biases.")
    pooled = torch.cat([samples.biases for samples in splits])
    values, codes = zip(*(column.unique(return_inverse=True) for column in pooled.T), strict=True)
    parts = torch.stack(codes, dim=1).split([len(samples) for samples in splits])
    renumbered = [samples.with_biases(part) for samples, part in zip(splits, parts, strict=True)]
    return renumbered, [len(distinct) for distinct in values]
