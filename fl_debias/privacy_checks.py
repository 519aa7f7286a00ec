"""What differential privacy needs of the data's size and of the model. Sites check these too."""

import math

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fl_debias.base.errors import UserError
from fl_debias.config.model import Config
from fl_debias.data.dataset import Schema
from fl_debias.models.build import example_inputs
from fl_debias.models.split import SplitModel


def require_small_delta(delta: float, rows: int, name: str = "privacy.delta") -> None:
    """The rows are rounded up to one digit, or a server could find their number by trying."""
    step = 10 ** (len(str(rows)) - 1)
    if delta * (about := math.ceil(rows / step) * step) > 1:
        raise UserError(
            f"{name}={delta:g} is above one over the number of rows, which would allow whole "
            f"records to leak. Set it to 1e-{len(str(about))} or less."
        )


def require_trainable(config: Config, schema: Schema, model: SplitModel) -> None:
    """`model` has its initial weights."""
    for layer in model.modules():
        if isinstance(layer, _BatchNorm) and not _has_statistics(layer):
            raise UserError(
                f"privacy.epsilon cannot train the BatchNorm of model.name={config.model.name}, "
                "whose statistics mix the records of a batch. Use model.name=compact, a model with "
                "GroupNorm or LayerNorm, or a pretrained one, whose statistics then stay fixed."
            )
    require_rows_apart(model, schema)


@torch.no_grad()
def require_rows_apart(model: nn.Module, schema: Schema) -> None:
    """A row's output must be the same in any company. The model is in eval mode."""
    inputs = example_inputs(schema, 6).to(next(model.parameters()).device)
    together, apart = model(inputs), torch.cat([model(part) for part in inputs.split(2)])
    if (together - apart).abs().max() > 1e-2 * together.abs().max():
        raise UserError(
            "privacy.epsilon needs a model whose output for a record does not depend on the rest "
            "of the batch, nor on chance, in eval mode. Take out what mixes or draws."
        )


def _has_statistics(layer: _BatchNorm) -> bool:
    return layer.running_var is not None and bool((layer.running_var != 1).any())
