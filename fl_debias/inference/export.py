"""Write a model as a torch.export program or as ONNX, and check what was written."""

import logging
import tempfile
import warnings
from pathlib import Path

import torch
from torch import Tensor

from bise_pruning.graph.calling import failure
from bise_pruning.graph.surgery import TOLERANCE, difference
from fl_debias.base import storage
from fl_debias.base.errors import RunError, UserError
from fl_debias.base.imports import import_extra
from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Schema
from fl_debias.folders.run import RunFolder
from fl_debias.inference.trained import load_model, pick_stage
from fl_debias.models.build import example_inputs
from fl_debias.models.saved import SavedModel
from fl_debias.models.split import SplitModel
from fl_debias.models.thresholded import ThresholdedModel

FORMATS = {"onnx": ".onnx", "torch": ".pt2"}
Free = tuple[object, ...]  # for each argument, the axes that may have any size


def export(
    folder: RunFolder, out: Path | None, format_: str | None, stage: str | None, client: str | None
) -> tuple[Path, float]:
    """The file written, and its largest logit error relative to the model."""
    by_suffix = {suffix: name for name, suffix in FORMATS.items()}
    format_ = format_ or (by_suffix.get(out.suffix.lower()) if out else "torch")
    if format_ not in FORMATS:
        raise UserError(
            "Pass --format onnx or --format torch, or an --out ending in .onnx or .pt2."
        )
    stage = pick_stage(folder, stage)
    model, schema = (
        load_model(folder.path, stage, client),
        SavedModel.read(folder.models / stage).schema,
    )
    if out is None:
        owner = "" if client is None else f"-client-{storage.file_name(client)}"
        out = folder.path / "exports" / f"{stage}{owner}{FORMATS[format_]}"
    elif out.exists():
        raise UserError(f"{out} already exists. Choose another --out.")

    # Checked on another batch size than it was traced with.
    example, probe = _arguments(model, schema, 4), _arguments(model, schema, 7)
    batch = {0: torch.export.Dim.DYNAMIC}
    length = {1: torch.export.Dim.DYNAMIC} if "tokenizer" in schema.encoding else {}
    free = (batch | length, batch)[: len(example)]
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        draft = Path(scratch, f"model{FORMATS[format_]}")
        write = _write_onnx if format_ == "onnx" else _write_program
        with torch.no_grad():
            expected = model(*probe.values())
        try:
            actual = write(model, example, free, draft, probe).detach()
        except UserError:
            raise
        except Exception as cause:
            why = failure(cause).partition("\n")[0]
            raise UserError(f"PyTorch cannot export this model: {why}") from cause
        error = difference(actual, expected)
        if not error <= TOLERANCE:
            raise RunError(f"The exported model differs from the original by {error:.1e}.")
        storage.write_bytes(out, draft.read_bytes())
    return out, error


def _arguments(model: SplitModel, schema: Schema, rows: int) -> Tensors:
    arguments = {"inputs": example_inputs(schema, rows)}
    if isinstance(model, ThresholdedModel):
        arguments["biases"] = torch.arange(rows)[:, None] % torch.tensor(model.offsets.shape)
    return arguments


def _write_program(
    model: SplitModel, example: Tensors, free: Free, path: Path, probe: Tensors
) -> Tensor:
    program = torch.export.export(model, (*example.values(),), dynamic_shapes=free)
    torch.export.save(program, path)
    return program.module()(*probe.values())


def _write_onnx(
    model: SplitModel, example: Tensors, free: Free, path: Path, probe: Tensors
) -> Tensor:
    import_extra("onnxscript", "onnx")
    runtime = import_extra("onnxruntime", "onnx")
    runtime.disable_telemetry_events()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.onnx.export(
        model,
        (*example.values(),),
        path,
        input_names=list(example),
        output_names=["logits"],
        dynamic_shapes=free,
        dynamo=True,
        external_data=False,
        verbose=False,
    )
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {k: v.numpy() for k, v in probe.items()})[0])
