"""A model of two classes that draws its line elsewhere for each bias value."""

import torch
from torch import Tensor

from fl_debias.base.errors import UserError
from fl_debias.base.tensors import Tensors
from fl_debias.models.split import SplitModel


class ThresholdedModel(SplitModel):
    offsets: Tensor  # added to the second class's logit; an axis for each bias

    def __init__(self, model: SplitModel, offsets: Tensor) -> None:
        super().__init__(model.extractor, model.head)
        self.register_buffer("offsets", offsets.to(model.device))
        self.train(model.training)

    def forward(self, inputs: Tensor, biases: Tensor | None = None) -> Tensor:
        """`biases` is [rows, biases], of positions among the values in the model's schema."""
        if biases is None:
            raise UserError(
                "The thresholded model needs each row's bias value: call model(inputs, biases), "
                "or load another stage."
            )
        if not torch.compiler.is_compiling():
            self._require_codes(biases, len(inputs))
        return logits_from(self, self.extractor(inputs), biases)

    def _require_codes(self, biases: Tensor, rows: int) -> None:
        sizes = self.offsets.shape
        fits = isinstance(biases, Tensor) and biases.dtype in (torch.long, torch.int)
        if fits and biases.numel() == rows * len(sizes) and len(biases) == rows:
            codes = biases.cpu().reshape(rows, len(sizes))
            if ((codes >= 0) & (codes < torch.tensor(sizes))).all():
                return
        raise UserError(
            f"`biases` must be a tensor of shape [{rows}, {len(sizes)}], with whole numbers from 0 "
            f"to under {list(sizes)}: positions among schema.biases in models/thresholded.json."
        )


def logits_from(model: SplitModel, features: Tensor, biases: Tensor) -> Tensor:
    """The logits of any stage's model. Only a thresholded one looks at `biases`."""
    logits = model.head(features)
    if not isinstance(model, ThresholdedModel):
        return logits
    own = model.offsets[biases.to(logits.device).reshape(-1, model.offsets.dim()).unbind(1)]
    return logits + torch.stack([torch.zeros_like(own), own], 1)


def restored(model: SplitModel, weights: Tensors) -> SplitModel:
    """`model` with these weights, and with their decision offsets if they have any."""
    if "offsets" in weights:
        model = ThresholdedModel(model, weights["offsets"].clone())
    model.load_state_dict(weights)
    return model
