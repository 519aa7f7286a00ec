"""BISE from start to end, for a model and a data set in one place."""

import warnings
from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from bise_pruning.errors import BiseError
from bise_pruning.finetune.loop import finetune as run_finetuning
from bise_pruning.finetune.loop import recipe_for
from bise_pruning.finetune.sampling import Sampling
from bise_pruning.graph.analysis import find_structure, untraceable
from bise_pruning.graph.calling import Inputs, device_of
from bise_pruning.graph.copies import clone, eval_copy
from bise_pruning.graph.cost import count_macs, count_parameters
from bise_pruning.graph.endings import Ending, find_ending
from bise_pruning.graph.gates import GatedModel
from bise_pruning.graph.surgery import cut, remove
from bise_pruning.progress import Progress
from bise_pruning.result import Extraction
from bise_pruning.samples.accuracy import Scoring, drawn_from_each_group
from bise_pruning.samples.identify import in_standard_units, predicted_biases, train_identifier
from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.rows import Keys, Names, Rows, Value, number_biases, read_rows
from bise_pruning.samples.targets import Labels, Number, Target
from bise_pruning.samples.tasks import Loss, Task, fitted_to, require_outputs, target_for, with_loss
from bise_pruning.samples.weights import GroupWeights, count_groups
from bise_pruning.search.budget import Budget
from bise_pruning.search.local import LocalSource
from bise_pruning.search.masks import Masks
from bise_pruning.search.schedule import search_round
from bise_pruning.settings import FinetuneSettings, SearchSettings


def extract(
    model: nn.Module,
    dataset: Any,
    head: str | None = None,
    *,
    task: Task | None = None,
    loss: Loss | None = None,
    validation: Any = None,
    holdout: float = 0.2,
    settings: SearchSettings | None = None,
    finetune: FinetuneSettings | bool = False,
    goal: Literal["balanced", "worst-group"] = "balanced",
    identifier: nn.Module | None = None,
    seed: int = 0,
    inputs: Names = None,
    label: Names = None,
    bias: Names = None,
    progress: bool = True,
    **changes: Any,
) -> Extraction:
    """Find a smaller, less biased network inside `model`, which is left as it is.

    `dataset` yields (x, label, bias), with several bias values if there are several biases; or
    dicts, whose keys `inputs`, `label` and `bias` name. If it yields (x, label), the predictions
    of `identifier` stand in for the bias; by default that is a fresh copy of the model, trained
    for one epoch. `changes` are fields of `SearchSettings`, such as `steps=600` or
    `sparsity=0.5`. With `validation`, the best masks on it are kept. Without, a share `holdout` of
    each group serves only to score the result. The goal `worst-group` fine-tunes, with weights
    that move towards the groups that do worst.

    A label is a class, a vector of yes-or-no labels with NaN for "not known", or a number; `task`
    says which, where the data leaves a doubt. `loss(outputs, labels)` replaces the usual loss.
    """
    if not 0 <= holdout < 1:
        raise BiseError(f"holdout must be at least 0 and below 1, not {holdout}.")
    settings = _settle(settings, changes, has_validation=validation is not None)
    tuning, follows = recipe_for(model, finetune, goal), goal == "worst-group"
    model, shown = _own_copy(model, bool(tuning)), Progress(progress)
    with torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(seed)
        keys = Keys(inputs, label, bias, model)
        rows = [_read(data, keys, shown) for data in (dataset, validation) if data is not None]
        splits, values = _numbered(rows, target_for(rows[0].labels, task))
        example, target = splits[0].example(device_of(model)), splits[0].target
        model, ending = _called_once(model, example, head, target)
        codes = max(require_outputs(target, ending.shape, own.labels) for own in splits)
        if loss is not None:
            outputs = find_ending(model, example, head, target=Labels()).shape[1]
            target = with_loss(target, loss, splits[0].labels, outputs)
            splits = [replace(own, target=target) for own in splits]
        if values:  # data that BISE cannot use is refused before any long work
            _weigh(splits[0], codes, values, settings)

        with ending.as_logits(model):
            shown.say("Tracing the model")
            structure = find_structure(model, example, head)
            Budget(structure, settings).require_reachable()
            if not values:
                splits, values = _with_guessed_biases(splits, model, identifier, shown)
            train, scored, scored_on = _divided(splits, holdout)
            sizes = [len(names) for names in values]
            counts, weights = _weigh(train, codes, values, settings)

            gated = GatedModel(model, structure)
            masks = Masks(structure.units, gated.feature_size, sizes, settings).to(gated.device)
            chooses = None if validation is None else scored
            source = LocalSource(gated, masks, train, weights, chooses)
            for round_ in shown.over("Searching", range(1, settings.rounds + 1)):
                search_round(source, round_)
            mask = structure.mask(masks.chosen)
            remove(model, structure, mask, example)  # for its check: this copy has our hooks

        result = pruned = cut(model, structure.plan(mask))
        if tuning:
            with ending.as_logits(result := clone(pruned)):
                steps = shown.over("Fine-tuning", range(tuning.steps))
                unit = target.spread if isinstance(target, Number) and ending.layer else 1
                sampling = Sampling.of(counts, weights, tuning, target)
                run_finetuning(
                    result,
                    structure.head,
                    train,
                    sampling,
                    tuning,
                    steps,
                    follows_errors=follows,
                    unit=unit,
                )

        shown.say("Scoring")
        scoring, scores = Scoring(scored, splits[-1], values), []
        for stage in (model, result):
            with ending.as_logits(stage):
                scores.append(scoring.scores(stage))
        macs = count_macs(model, example), count_macs(clone(pruned), example)

    extraction = Extraction(
        model=result,
        pruned=pruned,
        masks=structure.split(mask),
        left_whole=structure.left_whole,
        plan=structure.plan(mask),
        parameters=(count_parameters(model), count_parameters(pruned)),
        macs=macs,
        samples_processed=source.samples_processed,
        accuracy=(scoring.by_group(scores[0]), scoring.by_group(scores[1])),
        scored_on=scored_on,
        gained=scoring.gains(scores[0], scores[1], follows),
    )
    shown.say(repr(extraction))
    if not extraction.gained:
        warnings.warn(f"Keep your own model, unless size matters more: {extraction}", stacklevel=2)
    return extraction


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


def _own_copy(model: nn.Module, is_tuned: bool) -> nn.Module:
    if not isinstance(model, nn.Module) or not list(model.parameters()):
        raise BiseError(f"The model must be an nn.Module with weights, not {type(model).__name__}.")
    if is_tuned and not any(weight.requires_grad for weight in model.parameters()):
        raise BiseError(
            "Every layer is frozen, so none can be fine-tuned. Call requires_grad_(True) on "
            "those that may change."
        )
    try:
        return eval_copy(model)
    except Exception as error:
        raise BiseError(f"The model cannot be copied: {error}") from error


def _called_once(
    model: nn.Module, example: Inputs, head: str | None, target: Target
) -> tuple[nn.Module, Ending]:
    try:
        model = eval_copy(model, example)
        return model, find_ending(model, example, head, target=target)
    except BiseError:
        raise
    except Exception as error:
        raise untraceable(error) from error


def _read(dataset: Any, keys: Keys, progress: Progress) -> Rows:
    if isinstance(dataset, Samples):
        return Rows(dataset.fetch, dataset.labels, dataset.biases.tolist())
    return read_rows(dataset, keys, progress)


def _numbered(rows: list[Rows], target: Target) -> tuple[list[Samples], list[list[Value]]]:
    biases, values = number_biases(rows)
    pairs = zip(rows, biases, strict=True)
    splits = [Samples(r.fetch, fitted_to(target, r.labels), b, target=target) for r, b in pairs]
    if not all((own.codes >= 0).any() for own in splits):
        raise BiseError("No sample has a label that is known.")
    return splits, values


def _with_guessed_biases(
    splits: list[Samples], model: nn.Module, identifier: nn.Module | None, shown: Progress
) -> tuple[list[Samples], list[list[Value]]]:
    shown_to = splits
    if identifier is None:
        shown_to = in_standard_units(splits)
        identifier = train_identifier(model, shown_to[0], shown)
    identifier, target = eval_copy(identifier), splits[0].target
    example = splits[0].example(device_of(identifier))
    with find_ending(identifier, example, target=target).as_logits(identifier):
        guesses = [predicted_biases(identifier, samples) for samples in shown_to]
    if torch.equal(guesses[0], splits[0].codes):
        raise BiseError(
            "There are no conflicting samples: the identifier gets every label right, so its "
            "predictions cannot stand in for a bias. Give bias values, or a weaker identifier."
        )
    pairs = zip(splits, guesses, strict=True)
    return _numbered([Rows(s.fetch, s.labels, guessed.tolist()) for s, guessed in pairs], target)


def _divided(splits: list[Samples], holdout: float) -> tuple[Samples, Samples, str]:
    """The samples to learn from, those to score on, and what the latter are."""
    train = splits[0]
    if len(splits) > 1:
        return train, splits[1], "validation"
    if holdout and (is_held := drawn_from_each_group(train, holdout)).any():
        kept, held = (train.subset(own.nonzero()[:, 0]) for own in (~is_held, is_held))
        return kept, held, "held-out"
    return train, train.subset(drawn_from_each_group(train, 1).nonzero()[:, 0]), "training"


def _weigh(
    train: Samples, codes: int, values: list[list[Value]], settings: SearchSettings
) -> tuple[Tensor, GroupWeights]:
    counts = count_groups(train.codes, train.biases, (codes, *map(len, values)))
    return counts, GroupWeights.from_counts(counts, settings.weighting, train.target)
