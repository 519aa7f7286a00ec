"""Write a model as a torch.export program or as ONNX, and check what was written."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bise_pruning.graph.calling import failure
from bise_pruning.graph.surgery import TOLERANCE, difference
from fl_debias.base import storage
from fl_debias.base.errors import RunError, UserError
from fl_debias.base.tensors import Tensors
from fl_debias.folders.run import RunFolder
from fl_debias.inference import onnx_file
from fl_debias.inference.exported import KEY, description
from fl_debias.inference.fronts import PLAIN, front_of
from fl_debias.inference.trained import Trained, pick_stage
from fl_debias.models.thresholded import ThresholdedModel

FORMATS = {"onnx": ".onnx", "torch": ".pt2"}
_BIASES = "biases"


class Standalone(nn.Module):
    """From named inputs to named outputs."""

    def __init__(self, trained: Trained) -> None:
        super().__init__()
        self.front = front_of(trained.saved.schema.encoding, trained.data)
        self.network, self.decision = trained.network, trained.decision
        self.inputs, self.has_risks = self.front.inputs, bool(trained.classes)
        if isinstance(self.network, ThresholdedModel):
            how = "[rows, biases]: each value's place in its list"
            self.inputs[_BIASES] = {"how": how, "values": trained.saved.schema.biases}

    def example(self, rows: int) -> Tensors:
        example = self.front.example(rows)
        if isinstance(self.network, ThresholdedModel):
            sizes = torch.tensor(self.network.offsets.shape)
            example[_BIASES] = torch.arange(rows)[:, None] % sizes
        return example

    def free_axes(self) -> dict[str, dict[int, Any]]:
        axes = {
            name: (0,) if name == _BIASES else self.front.free_axes(name) for name in self.inputs
        }
        return {name: dict.fromkeys(own, torch.export.Dim.DYNAMIC) for name, own in axes.items()}

    def forward(self, inputs: Tensors) -> Tensors:
        biases = [inputs[_BIASES]] if isinstance(self.network, ThresholdedModel) else []
        logits = self.network(self.front(inputs), *biases)
        values, answers = self.decision(logits, *biases)
        if not self.has_risks:
            return {"prediction": answers}
        return {"logits": logits, "probabilities": values, "prediction": answers}


class _AsLoaded(Standalone):
    """Where the caller prepares the inputs, a program is called as `load_model`'s module is."""

    def forward(self, *inputs: Tensor) -> Tensor:  # type: ignore[override]
        outputs = super().forward(dict(zip(self.inputs, inputs, strict=True)))
        return outputs["logits"] if self.has_risks else outputs["prediction"][:, None]


def export(
    folder: RunFolder, out: Path | None, format_: str | None, stage: str | None, client: str | None
) -> tuple[Path, float]:
    """The file written, and its largest error relative to the model."""
    by_suffix = {suffix: name for name, suffix in FORMATS.items()}
    format_ = format_ or (by_suffix.get(out.suffix.lower()) if out else "torch")
    if format_ not in FORMATS:
        raise UserError(
            "Pass --format onnx or --format torch, or an --out ending in .onnx or .pt2."
        )
    trained = Trained.of(folder, stage, client)
    if out is None:
        folder.require_writable()
        owner = "" if client is None else f"-client-{storage.file_name(client)}"
        out = folder.path / "exports" / f"{pick_stage(folder, stage)}{owner}{FORMATS[format_]}"
    elif out.exists():
        raise UserError(f"{out} already exists. Choose another --out.")

    model = Standalone(trained).eval()
    about = description(trained, model.inputs, model.example(2))
    probe = model.example(7)  # of other sizes than it is traced with
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        draft = Path(scratch, f"model{FORMATS[format_]}")
        with torch.no_grad():
            expected = model(probe)
        try:
            if format_ == "onnx":
                traced = _traced(model, (model.example(4),), (model.free_axes(),))
                onnx_file.write(traced, list(expected), trained, model.inputs, about, draft)
                actual = onnx_file.run(draft, model.inputs, probe)
            else:
                actual = _write_program(trained, model, about, draft, probe)
        except UserError:
            raise
        except Exception as cause:
            why = failure(cause).partition("\n")[0]
            raise UserError(f"PyTorch cannot export this model: {why}") from cause
        pairs = list(zip(actual, expected.values(), strict=False))[:2]
        if not (error := max(difference(a.view_as(b), b) for a, b in pairs)) <= TOLERANCE:
            raise RunError(f"The exported model differs from the original by {error:.1e}.")
        storage.write_bytes(out, draft.read_bytes())
    return out, error


@torch.no_grad()
def _write_program(
    trained: Trained, model: Standalone, about: str, path: Path, probe: Tensors
) -> list[Tensor]:
    example, free = model.example(4), model.free_axes()
    if is_plain := model.inputs.keys() <= {PLAIN, _BIASES}:
        program = _traced(_AsLoaded(trained).eval(), (*example.values(),), ((*free.values(),),))
    else:
        program = _traced(model, (example,), (free,))
    torch.export.save(program, path, extra_files={KEY: about})
    written = program.module()
    return [written(*probe.values())] if is_plain else list(written(probe).values())


def _traced(model: nn.Module, example: tuple[Any, ...], free: Any) -> torch.export.ExportedProgram:
    return torch.export.export(model, example, dynamic_shapes=free, strict=False)
