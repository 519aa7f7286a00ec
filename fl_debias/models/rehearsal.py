"""Do to a copy of the model, on one batch, all that a run will do to it."""

import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from bise_pruning.errors import BiseError
from bise_pruning.graph.analysis import a_third_off, find_structure
from bise_pruning.graph.calling import failure, steady
from bise_pruning.graph.copies import eval_copy
from bise_pruning.graph.gates import GatedModel
from bise_pruning.graph.structure import Plan, Structure
from bise_pruning.graph.surgery import TOLERANCE, difference, remove
from bise_pruning.samples.targets import Target
from fl_debias.base import seeds
from fl_debias.base.errors import UserError
from fl_debias.base.tensors import snapshot
from fl_debias.data.dataset import Schema
from fl_debias.models.build import ModelSettings, example_inputs
from fl_debias.models.modes import train_mode
from fl_debias.models.saved import SavedModel
from fl_debias.models.split import SplitModel

ROWS = 3  # unlike any batch that the model has seen so far
_NO_HEAD = (
    "The model's logits do not come straight from an nn.Linear, so its scores stand in for its "
    "features, and methods that keep a private head have none to train."
)
_WITHOUT_BISE = " To train without BISE, set bise.enabled=false."


def rehearse(
    model: SplitModel,
    settings: ModelSettings,
    schema: Schema,
    inputs: Tensor,
    labels: Tensor,
    prunes: bool,
) -> list[str]:
    """Raises a UserError for what would fail later. Returns notes on what is left as it is."""
    rows, cpu = torch.arange(ROWS) % len(inputs), torch.device("cpu")
    inputs, labels = inputs[rows].cpu(), labels[rows].cpu()
    plan: Plan = {}
    notes = [] if model.has_own_head else [_NO_HEAD]
    with lent_randomness(), torch.enable_grad():
        with _trying("trained"):
            model = eval_copy(model).placed(cpu)
            _train_step(model, inputs, labels, schema.task)
        if prunes:
            with _trying("pruned", _WITHOUT_BISE):
                structure = find_structure(model, example_inputs(schema), "head")
                mask = a_third_off(structure)
                _search_step(model, structure, inputs)
                model, plan = remove(model, structure, mask, inputs), structure.plan(mask)
            with _trying("fine-tuned after pruning", _WITHOUT_BISE):
                _train_step(model, inputs, labels, schema.task)
            notes += _left_whole(structure)
        with _trying("saved and loaded"):
            _save_and_load(model, SavedModel(settings, schema, _state(model), plan), inputs)
    return notes


def _train_step(model: SplitModel, inputs: Tensor, labels: Tensor, target: Target) -> None:
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not trained:
        raise UserError("every layer is frozen")
    watches = [layer.register_forward_hook(_refuse_nan) for layer in model.modules()]
    train_mode(model)
    loss = target.loss(model(inputs), labels)
    for watch in watches:
        watch.remove()
    try:
        loss.backward()
    except RuntimeError as error:
        stuck = next((name for name, p in reversed(trained.items()) if p.grad is None), "head")
        raise UserError(f"no gradient gets back to '{stuck}': {error}") from error
    for name, weight in reversed(trained.items()):
        if (gradient := weight.grad) is not None:
            if gradient.is_sparse or not gradient.sum().isfinite():
                what = "sparse; build it with sparse=False" if gradient.is_sparse else "not finite"
                raise UserError(f"the gradient of '{name}' is {what}")
            weight.data.sub_(gradient.sign(), alpha=1e-4)
    model.eval().zero_grad()


def _refuse_nan(layer: nn.Module, args: object, output: object) -> None:
    if isinstance(output, Tensor) and output.isnan().any():
        raise FloatingPointError("the output holds NaN")


def _search_step(model: SplitModel, structure: Structure, inputs: Tensor) -> None:
    gates = torch.ones(len(inputs), structure.units, requires_grad=True)
    GatedModel(model, structure)(inputs, gates)[0].sum().backward()


def _state(model: SplitModel) -> dict[str, Tensor]:
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor):
            raise UserError(f"'{name}' is not a tensor")
    return snapshot(model)


@torch.no_grad()
def _save_and_load(model: SplitModel, saved: SavedModel, inputs: Tensor) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        saved.save(Path(scratch, "model"))
        loaded = SavedModel.read(Path(scratch, "model"), saved.settings.thing).build()
    expected, actual = _outputs(model, inputs), _outputs(loaded, inputs)
    if not difference(actual[""], expected[""]) <= TOLERANCE:
        name = next(
            name
            for name, output in expected.items()
            if name not in actual or not difference(actual[name], output) <= TOLERANCE
        )
        raise UserError(
            f"it then predicts otherwise, from '{name}' on. That layer or its input depends on "
            "something outside the state_dict: keep that in a persistent buffer"
        )


def _outputs(model: SplitModel, inputs: Tensor) -> dict[str, Tensor]:
    """Of every module, in the order in which they finish."""
    names, outputs = {module: name for name, module in model.named_modules()}, {}

    def keep(module: nn.Module, args: object, output: object) -> None:
        if isinstance(output, Tensor) and output.is_floating_point() and output.numel():
            outputs[names[module]] = output.clone()

    for module in names:
        module.register_forward_hook(keep)
    with steady():
        model(inputs)
    return outputs


def _left_whole(structure: Structure) -> list[str]:
    names: dict[str, list[str]] = {}
    for name, why in structure.left_whole.items():
        names.setdefault(why, []).append(name)
    return [_as_named(f"BISE leaves {', '.join(n)} whole: {why}.") for why, n in names.items()]


def _as_named(text: str) -> str:
    """With layers named as in the user's own model."""
    return text.replace("extractor.body.", "").replace("'extractor.body'", "'forward'")


@contextmanager
def _trying(done: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        why = str(error) if isinstance(error, UserError | BiseError) else failure(error)
        text = f"The model cannot be {done}: {why.rstrip('.')}.{advice}"
        raise UserError(_as_named(text)) from error


@contextmanager
def lent_randomness() -> Iterator[None]:
    """A user's code may draw from any generator."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with seeds.seeded(0, "rehearsal"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
