"""How much of a GPU's memory one client needs."""

import torch
from torch import Tensor

from fl_debias.data.inputs.resident import resident_bytes
from fl_debias.models.build import build_model, example_inputs
from fl_debias.preflight import Survey, trained_schema

CONTEXT_BYTES = 1 << 30  # CUDA's context, and cuDNN's workspace
# Weights, gradients, two moments, and the copies that MOON, Ditto or pruning keep.
COPIES_OF_WEIGHTS = 7
BACKBONE_BYTES = 2 << 30  # a frozen model, and a batch on its way through
_PROBE_ROWS = 4


def client_bytes(found: Survey) -> int:
    config, schema = found.config, trained_schema(found.config, found.schema)
    model = build_model(config.model, schema, config.seed, with_weights=False).train()
    weights = {p.untyped_storage().data_ptr(): p.nbytes for p in model.parameters()}
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(example_inputs(schema, _PROBE_ROWS))
    per_row = sum(size for at, size in saved.items() if at not in weights) // _PROBE_ROWS
    batch = max(config.train.batch_size, config.bise.batch_size if config.debiases else 0)
    rows = len(next(iter(found.shards.values())).dataset)
    return (
        CONTEXT_BYTES
        + BACKBONE_BYTES * bool(config.data.backbone)
        + COPIES_OF_WEIGHTS * sum(weights.values())
        + 2 * batch * per_row  # activations, and their gradients
        + resident_bytes(rows, schema)
    )
