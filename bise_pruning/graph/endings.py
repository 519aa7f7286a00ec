"""How a model ends: which of its outputs holds the answers, and which layer made it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bise_pruning.graph.calling import Inputs, call, candidates, evaluating, fresh, tensors_in
from bise_pruning.graph.copies import eval_copy
from bise_pruning.samples.targets import CLASSES, Target

_Calls = dict[str, list[tuple[Tensor, Tensor]]]  # each linear layer's inputs and outputs


@dataclass(frozen=True)
class Ending:
    position: int  # among the tensors that the model returns
    layer: str | None  # the nn.Linear that yields the logits, if one does
    probabilities: bool  # a softmax or a sigmoid comes last
    shape: torch.Size  # [batch, outputs], if the model is fit for the target
    target: Target = CLASSES

    def logits(self, output: Any) -> Tensor:
        scores = candidates(output)[self.position]
        scores = self.target.from_probabilities(scores) if self.probabilities else scores
        return self.target.shaped(scores)

    @contextmanager
    def as_logits(self, model: nn.Module) -> Iterator[None]:
        """Meanwhile `model` returns its logits, as does every copy that is made of it."""
        with ExitStack() as hooks:
            if self.position or self.probabilities:
                reader = _Reader(self)
                if self.layer is not None:
                    layer = model.get_submodule(self.layer)
                    hooks.enter_context(layer.register_forward_hook(reader.keep))
                hooks.enter_context(model.register_forward_hook(reader.answer))
            yield


class _Reader:
    """Prefers the layer's own output, since probabilities that round to 1 have no gradient."""

    def __init__(self, ending: Ending) -> None:
        self.ending, self.kept = ending, list[Tensor]()

    def keep(self, layer: nn.Module, args: Any, output: Tensor) -> None:
        self.kept[:] = [output.clone()]

    def answer(self, model: nn.Module, args: Any, output: Any) -> Tensor:
        return self.kept.pop() if self.kept else self.ending.logits(output)


def find_ending(
    model: nn.Module,
    example: Inputs,
    head: str | None = None,
    classes: int | None = None,
    target: Target = CLASSES,
) -> Ending:
    """Of several outputs the first counts, unless `head`, `classes` or its use rules it out."""
    run = partial(call, model := eval_copy(model), fresh(example))
    return ending_in(model, run, head, classes, target)


def ending_in(
    model: nn.Module,
    run: Callable[[], Any],
    head: str | None = None,
    classes: int | None = None,
    target: Target = CLASSES,
    stays: bool = False,
) -> Ending:
    """The same in one call of `model` itself. A head that `stays` in its model may have several
    uses there, and outputs of any shape."""
    calls = _Calls()
    with ExitStack() as hooks, evaluating(model), torch.random.fork_rng([]):
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear):
                note = partial(_note, calls, name)
                hooks.enter_context(layer.register_forward_hook(note, with_kwargs=True))
        outputs = candidates(run())
    endings = [_ending(place, own, calls, target, stays) for place, own in enumerate(outputs)]
    features = [calls[ending.layer][0][0] for ending in endings if ending.layer is not None]

    def doubts(ending: Ending) -> tuple[bool, ...]:
        return (
            head is not None and f".{head}." not in f".{ending.layer}.",
            len(ending.shape) != 2 or classes not in (None, ending.shape[1]),
            any(torch.equal(outputs[ending.position], x) for x in features),
        )

    return min(endings, key=doubts)


def _note(calls: _Calls, name: str, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    x, y = next(tensors_in([args, kwargs])), next(tensors_in(output))
    calls.setdefault(name, []).append((x, y.clone()))


def _ending(position: int, output: Tensor, calls: _Calls, target: Target, stays: bool) -> Ending:
    shape = target.shaped(output).shape
    if not output.is_floating_point() or not (stays or len(shape) == 2):
        return Ending(position, None, False, shape, target)
    for name, (*earlier, (_, logits)) in reversed(calls.items()):
        is_simple = not earlier and logits.dim() == 2 and len(logits) == shape[0]
        if logits.numel() != output.numel() or not (stays or is_simple):
            continue
        for form, probabilities in target.endings(logits.reshape(-1, logits.shape[-1])):
            given = output.reshape(form.shape).float()
            if torch.allclose(given, form.float(), atol=1e-7, equal_nan=stays):
                return Ending(position, name, probabilities, shape, target)
    adds_up = output.shape == shape and bool((output.sum(1) - 1).abs().max() < 1e-5)
    return Ending(position, None, adds_up and bool(output.min() >= 0), shape, target)
