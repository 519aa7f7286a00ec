"""BISE from start to end, for a model and a data set in one place."""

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
from bise_pruning.samples.accuracy import measure_accuracy
from bise_pruning.samples.identify import predicted_biases, train_identifier
from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.rows import Keys, Names, Rows, Value, number_biases, read_rows
from bise_pruning.samples.weights import GroupWeights, count_groups
from bise_pruning.search.budget import Budget
from bise_pruning.search.local import LocalSource
from bise_pruning.search.masks import Masks
from bise_pruning.search.schedule import search_round
from bise_pruning.settings import FinetuneSettings, SearchSettings

SCORED_TRAINING_SAMPLES = 2000


def extract(
    model: nn.Module,
    dataset: Any,
    head: str | None = None,
    *,
    validation: Any = None,
    settings: SearchSettings | None = None,
    finetune: FinetuneSettings | bool = False,
    goal: Literal["balanced", "worst-group"] = "balanced",
    identifier: nn.Module | None = None,
    seed: int = 0,
    inputs: Names = None,
    label: str | None = None,
    bias: Names = None,
    progress: bool = True,
    **changes: Any,
) -> Extraction:
    """Find a smaller, less biased network inside `model`, which is left as it is.

    `dataset` yields (x, label, bias), with several bias values if there are several biases; or
    dicts, whose keys `inputs`, `label` and `bias` name. If it yields (x, label), the predictions
    of `identifier` stand in for the bias; by default that is a fresh copy of the model, trained
    for one epoch. `changes` are fields of `SearchSettings`, such as `steps=600` or
    `sparsity=0.5`. With `validation`, the best masks on it are kept. The goal `worst-group`
    fine-tunes, with weights that move towards the groups that do worst.
    """
    settings = _settle(settings, changes, has_validation=validation is not None)
    tuning, follows = recipe_for(model, finetune, goal), goal == "worst-group"
    model, shown = _own_copy(model, bool(tuning)), Progress(progress)
    with torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(seed)
        keys = Keys(inputs, label, bias, model)
        rows = [_read(data, keys, shown) for data in (dataset, validation) if data is not None]
        splits, values = _numbered(rows)
        example = splits[0].example(device_of(model))
        model, ending = _called_once(model, example, head)
        classes = _check_labels(ending, splits)
        if values:  # data that BISE cannot use is refused before any long work
            _weigh(splits[0], classes, values, settings)

        with ending.as_logits(model):
            shown.say("Tracing the model")
            structure = find_structure(model, example, head)
            Budget(structure, settings).require_reachable()
            if not values:
                if identifier is None:
                    identifier = train_identifier(model, splits[0], shown)
                splits, values = _with_guessed_biases(splits, identifier)
            train, held_out = splits[0], None if validation is None else splits[1]
            sizes = [len(names) for names in values]
            counts, weights = _weigh(train, classes, values, settings)

            gated = GatedModel(model, structure)
            masks = Masks(structure.units, gated.feature_size, sizes, settings).to(gated.device)
            source = LocalSource(gated, masks, train, weights, held_out)
            for round_ in shown.over("Searching", range(1, settings.rounds + 1)):
                search_round(source, round_)
            mask = structure.mask(masks.chosen)
            remove(model, structure, mask, example)  # for its check: this copy has our hooks

        result = pruned = cut(model, structure.plan(mask))
        if tuning:
            with ending.as_logits(result := clone(pruned)):
                steps = shown.over("Fine-tuning", range(tuning.steps))
                sampling = Sampling.of(counts, weights, tuning)
                run_finetuning(
                    result, structure.head, train, sampling, tuning, steps, follows_errors=follows
                )

        shown.say("Scoring")
        limit, accuracy = None if held_out else SCORED_TRAINING_SAMPLES, []
        for stage in (model, result):
            with ending.as_logits(stage):
                accuracy.append(measure_accuracy(stage, splits[-1], values, limit))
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
        accuracy=(accuracy[0], accuracy[1]),
        scored_on="validation" if held_out else "training",
    )
    shown.say(repr(extraction))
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


def _called_once(model: nn.Module, example: Inputs, head: str | None) -> tuple[nn.Module, Ending]:
    try:
        model = eval_copy(model, example)
        return model, find_ending(model, example, head)
    except BiseError:
        raise
    except Exception as error:
        raise untraceable(error) from error


def _read(dataset: Any, keys: Keys, progress: Progress) -> Rows:
    if isinstance(dataset, Samples):
        return Rows(dataset.fetch, dataset.labels, dataset.biases.tolist())
    return read_rows(dataset, keys, progress)


def _numbered(splits: list[Rows]) -> tuple[list[Samples], list[list[Value]]]:
    biases, values = number_biases(splits)
    return [Samples(s.fetch, s.labels, b) for s, b in zip(splits, biases, strict=True)], values


def _with_guessed_biases(
    splits: list[Samples], identifier: nn.Module
) -> tuple[list[Samples], list[list[Value]]]:
    identifier = eval_copy(identifier)
    with find_ending(identifier, splits[0].example(device_of(identifier))).as_logits(identifier):
        guesses = [predicted_biases(identifier, samples) for samples in splits]
    if torch.equal(guesses[0][:, 0], splits[0].labels):
        raise BiseError(
            "There are no conflicting samples: the identifier gets every label right, so its "
            "predictions cannot stand in for a bias. Give bias values, or a weaker identifier."
        )
    pairs = zip(splits, guesses, strict=True)
    return _numbered([Rows(s.fetch, s.labels, guessed.tolist()) for s, guessed in pairs])


def _weigh(
    train: Samples, classes: int, values: list[list[Value]], settings: SearchSettings
) -> tuple[Tensor, GroupWeights]:
    counts = count_groups(train.labels, train.biases, (classes, *map(len, values)))
    return counts, GroupWeights.from_counts(counts, settings.weighting)


def _check_labels(ending: Ending, splits: list[Samples]) -> int:
    if len(ending.shape) != 2:
        raise BiseError(
            "The model must return [batch, classes] logits, or one logit for two classes, "
            f"but their shape is {list(ending.shape)}."
        )
    classes = ending.shape[1]
    for samples in splits:
        for index in ((samples.labels < 0) | (samples.labels >= classes)).nonzero()[:1, 0]:
            raise BiseError(
                f"Sample {int(index)} has the label {int(samples.labels[index])}, which is out of "
                f"range: the model has {classes} classes, 0 to {classes - 1}."
            )
    return classes
