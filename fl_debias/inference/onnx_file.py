"""An ONNX file that takes categories as text, and answers with a class's own name."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_debias.base.imports import import_extra
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors
from fl_debias.inference.exported import INSIDE, KEY
from fl_debias.inference.trained import Trained

_OPSET = 20  # the first with regular expressions


def write(
    program: torch.export.ExportedProgram,
    outputs: list[str],
    trained: Trained,
    inputs: dict[str, Json],
    about: str,
    path: Path,
) -> None:
    import_extra("onnxscript", "onnx")
    onnx = import_extra("onnx", "onnx")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    # Unoptimised, the weights keep their names. ONNX Runtime optimises a graph as it loads it.
    made = torch.onnx.export(
        program, opset_version=_OPSET, dynamo=True, optimize=False, verbose=False
    )
    assert made is not None
    model = onnx.compose.add_prefix(made.model_proto, INSIDE, rename_functions=False, inplace=True)
    graph, before, after = model.graph, _Nodes(onnx), _Nodes(onnx)
    for (name, own), value in zip(inputs.items(), graph.input, strict=True):
        if "patterns" in own:
            before.find_place(name, own["patterns"], value.name)
            value.type.tensor_type.elem_type = onnx.TensorProto.STRING
        else:
            before.add("Identity", [name], value.name)
        value.name = name
    for name, value in zip(outputs, graph.output, strict=True):
        name += "_" * (name in inputs)
        if name.startswith("prediction") and trained.saved.schema.task.reads == "names":
            classes = onnx.numpy_helper.from_array(np.array(trained.classes))
            after.add(
                "Gather", [after.add("Constant", [], "/:classes", value=classes), value.name], name
            )
            value.type.tensor_type.elem_type = classes.data_type
        else:
            after.add("Identity", [value.name], name)
        value.name = name
    nodes = [*before.nodes, *graph.node, *after.nodes]
    del graph.node[:]
    graph.node.extend(nodes)
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del part.metadata_props[:]  # they quote this machine's paths
    onnx.helper.set_model_props(model, {KEY: about})
    path.write_bytes(model.SerializeToString())


def run(path: Path, inputs: dict[str, Json], probe: Tensors) -> list[Tensor]:
    """The outputs that are numbers."""
    runtime = import_extra("onnxruntime", "onnx")
    runtime.disable_telemetry_events()
    feed = {name: values.numpy() for name, values in probe.items()}
    for name, own in inputs.items():
        if "patterns" in own:
            feed[name] = np.array([*own["categories"], "no such category"], object)[feed[name]]
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return [torch.from_numpy(own) for own in session.run(None, feed)[:2]]


class _Nodes:
    def __init__(self, onnx: Any) -> None:
        self.onnx, self.nodes = onnx, list[Any]()

    def add(self, operation: str, inputs: list[str], output: str, **attributes: Any) -> str:
        self.nodes.append(self.onnx.helper.make_node(operation, inputs, [output], **attributes))
        return output

    def find_place(self, texts: str, patterns: list[str], place: str) -> None:
        """That of the first pattern to match, or one past the last."""
        axis = self.add("Constant", [], f"{place}:axis", value_ints=[1])
        column = self.add("Unsqueeze", [texts, axis], f"{place}:column")
        matches = [
            self.add("RegexFullMatch", [column], f"{place}:{at}", pattern=pattern)
            for at, pattern in enumerate([*patterns, "(?s).*"])
        ]
        flags = self.add("Concat", matches, f"{place}:flags", axis=1)
        ones = self.add("Cast", [flags], f"{place}:ones", to=self.onnx.TensorProto.FLOAT)
        self.add("ArgMax", [ones], place, axis=1, keepdims=0)
