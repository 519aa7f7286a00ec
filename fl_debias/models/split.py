"""The shape that every algorithm works on: features, then one linear layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bise_pruning.graph.calling import failure, logits_of, steady
from bise_pruning.graph.copies import clone, eval_copy
from bise_pruning.graph.endings import Ending, find_ending
from bise_pruning.graph.surgery import TOLERANCE, difference
from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.targets import CLASSES, Classes, Number, Target
from fl_debias.base.errors import UserError
from fl_debias.models.adapters import Adapter, Copyable, Exit, Features, Scores, comparable, plain


class SplitModel(Copyable):
    def __init__(self, extractor: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.extractor, self.head = extractor, head
        head.in_features, head.out_features = head.weight.shape[::-1]  # not numpy's integers

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.extractor(inputs))

    @property
    def device(self) -> torch.device:
        return next(self.head.parameters()).device

    @property
    def has_own_head(self) -> bool:
        """False where the features are the user's log-probabilities, and the head adds nothing."""
        return not isinstance(self.extractor, Scores)

    def placed(self, device: torch.device) -> "SplitModel":
        """On `device`, with its convolutions in their fastest layout if no code can mind."""
        if not isinstance(self.extractor, Adapter) or self.extractor.takes_any_layout:
            for layer in self.modules():
                if isinstance(layer, nn.Conv2d):
                    weight = layer.weight
                    weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        return self.to(device)

    @torch.no_grad()
    def features(self, samples: Samples, extract: Callable[[Any], Tensor] | None = None) -> Tensor:
        """`extract` is a faster way to run the extractor."""
        self.eval()
        # Filled in place: small tensors kept among large batches would fragment the heap.
        features, done = torch.empty(len(samples), self.head.in_features, device=self.device), 0
        for batch in map(
            self.extractor if extract is None else extract, samples.batches(self.device)
        ):
            features[done : done + len(batch)] = batch
            done += len(batch)
        return features

    @torch.no_grad()
    def absorb(self, offset: Tensor) -> None:
        """Predict from now on what head(features + offset) was."""
        head, offset = self.head, offset.to(self.device)
        if type(head).forward is nn.Linear.forward and "bias" in head._parameters:
            head.bias = nn.Parameter(head(offset), next(head.parameters()).requires_grad)
        else:
            self.extractor.register_forward_hook(partial(_shift, offset.clone()))


def _shift(offset: Tensor, extractor: nn.Module, args: Any, features: Tensor) -> Tensor:
    return features + offset.to(features.device)


@torch.no_grad()
def split(
    model: nn.Module, example: Tensor, outputs: int | None = None, target: Target = CLASSES
) -> SplitModel:
    """A copy of any model, in eval mode, taken apart at the nn.Linear that yields its logits.

    A softmax, log_softmax or sigmoid after that layer is left out, and the one logit of two
    classes becomes two. Without such a layer, the model's scores serve as its features.
    """
    try:
        model = clone(model).to(example.device)
        if any(p.is_floating_point() and p.dtype != torch.float32 for p in model.parameters()):
            model.float()
        example = plain(example)
        model = eval_copy(model, example)
        ending = find_ending(model, example, classes=outputs, target=target)
    except Exception as error:
        raise UserError(
            f"The model cannot take inputs of shape {list(example.shape[1:])}: {failure(error)}."
        ) from error
    if len(ending.shape) != 2 or ending.shape[0] != len(example):
        raise UserError(
            f"The model must return [batch, classes] logits, but for {len(example)} inputs "
            f"their shape is {list(ending.shape)}."
        )
    parts = _at_head(model, ending, example) or _whole(model, ending).to(example.device)
    if isinstance(parts.extractor, Adapter):
        parts.extractor.pads = not _takes_one(parts, example)
    return parts.eval()


def _at_head(model: nn.Module, ending: Ending, example: Tensor) -> SplitModel | None:
    if ending.layer is None:
        return None
    body, whole = clone(model), clone(model)
    head = body.get_submodule(ending.layer)
    assert isinstance(head, nn.Linear)
    own = _by_class(head) if isinstance(ending.target, Classes) else head
    if isinstance(ending.target, Number) and head.bias is None:  # for a change of units
        head.bias = nn.Parameter(head.weight.new_zeros(1), head.weight.requires_grad)
    if head is body:
        return SplitModel(nn.Identity(), own)
    exit_ = Exit(head)
    for name, module in list(body.named_modules(remove_duplicate=False)):
        if module is head:
            body.set_submodule(name, exit_)
    with steady(), ending.as_logits(whole):
        expected = comparable(logits_of(whole, example.clone(), ending.target), ending.target)
    try:
        parts = SplitModel(Features(body), own)
        with steady():
            actual = comparable(clone(parts)(example), ending.target)
    except Exception:
        return None  # the forward pass has other uses for the layer
    return parts if difference(actual, expected) <= TOLERANCE else None


def _by_class(head: nn.Linear) -> nn.Linear:
    """One logit z becomes (-z/2, z/2), whose softmax is its sigmoid."""
    if head.out_features > 1:
        return head
    pair = nn.Linear(head.in_features, 2, bias=head.bias is not None, device="meta")
    for name, _ in list(pair.named_parameters()):
        half, trains = getattr(head, name) / 2, next(head.parameters()).requires_grad
        setattr(pair, name, nn.Parameter(torch.cat([-half, half]), trains))
    return pair


def _whole(model: nn.Module, ending: Ending) -> SplitModel:
    classes = ending.shape[1]
    head = nn.Linear(classes, classes, device="meta")
    head.load_state_dict({"weight": torch.eye(classes), "bias": torch.zeros(classes)}, assign=True)
    return SplitModel(Scores(model, ending), head.requires_grad_(False))


def _takes_one(model: SplitModel, example: Tensor) -> bool:
    try:
        with steady():
            return eval_copy(model).extractor(example[:1]).shape == (1, model.head.in_features)
    except Exception:
        return False
