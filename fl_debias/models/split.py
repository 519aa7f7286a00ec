"""The shape that every algorithm works on: features, then one linear layer."""

import torch
from torch import Tensor, nn

from bise_pruning.calling import logits_of
from bise_pruning.samples import Samples
from fl_debias.base.errors import UserError


class SplitModel(nn.Module):
    def __init__(self, extractor: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.extractor, self.head = extractor, head
        head.in_features, head.out_features = head.weight.shape[::-1]  # not numpy's integers

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.extractor(inputs))

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def placed(self, device: torch.device) -> "SplitModel":
        """On `device`, with its convolutions in their fastest layout."""
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
        return self.to(device)

    @torch.no_grad()
    def features(self, samples: Samples) -> Tensor:
        self.eval()
        # Filled in place: small tensors kept among large batches would fragment the heap.
        features, done = self.head.weight.new_empty(len(samples), self.head.in_features), 0
        for batch in map(self.extractor, samples.batches(self.device)):
            features[done : done + len(batch)] = batch
            done += len(batch)
        return features

    @torch.no_grad()
    def absorb(self, offset: Tensor) -> None:
        """Make head(z) equal what head(z + offset) was."""
        self.head.bias = nn.Parameter(self.head(offset.to(self.device)))


@torch.no_grad()
def split(model: nn.Module, example: Tensor) -> SplitModel:
    """Take any classifier apart at the nn.Linear that yields its logits."""
    called: list[tuple[nn.Module, Tensor]] = []
    hooks = [
        layer.register_forward_hook(lambda layer, _, output: called.append((layer, output.clone())))
        for layer in model.modules()
        if isinstance(layer, nn.Linear)
    ]
    logits = logits_of(model.eval(), example)
    for hook in hooks:
        hook.remove()
    if not called or not torch.equal(called[-1][1], logits):
        raise UserError(
            "The model must end in an nn.Linear that yields its logits, with no softmax."
        )
    head = called[-1][0]
    assert isinstance(head, nn.Linear)
    if head is model:
        return SplitModel(nn.Identity(), head)
    model.set_submodule(next(n for n, m in model.named_modules() if m is head), nn.Identity())
    return SplitModel(_Features(model), head)


class _Features(nn.Module):
    """A classifier whose head was taken out, whatever it wraps its output in."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, inputs: Tensor) -> Tensor:
        return logits_of(self.body, inputs)
