"""What an exported file says about itself, and how its model is read back from it.

PyTorch's own loader unpickles. So the model is rebuilt from its recipe, with the file's weights.
"""

import json
import zipfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from bise_pruning.graph.surgery import TOLERANCE, difference
from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.base.imports import import_extra
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors
from fl_debias.data.settings import DataSettings
from fl_debias.folders.run import Lent
from fl_debias.inference.trained import Trained
from fl_debias.models.saved import SavedModel, checking

KEY = "fl_debias.json"  # of the description, among ONNX's metadata or a .pt2 file's extra files
INSIDE = "/"  # begins each name inside an ONNX graph, so that none is also a column's
_NETWORK = "network."
_OF_THIS_MACHINE = {"path", "cache", "frost", "in_memory"}
_PT2_TYPES = {5: torch.int64, 7: torch.float32, 8: torch.float64, 12: torch.bool}


def description(trained: Trained, inputs: dict[str, Json], example: Tensors) -> str:
    types = {name: str(own.dtype).removeprefix("torch.") for name, own in example.items()}
    fields = {
        "format": storage.FORMAT,
        "version": version("fl-debias"),
        "predicts": trained.saved.schema.task.purpose,
        "inputs": {name: {"type": types[name]} | own for name, own in inputs.items()},
        "classes": trained.classes,
        "rule": trained.decision.describe(),
        **trained.saved.recipe(),
        "data": trained.data.model_dump(mode="json", exclude=_OF_THIS_MACHINE),
        "probe": trained.probe().tolist(),
    }
    return json.dumps(fields)


def read_export(path: Path, lent: Lent) -> Trained:
    if not path.is_file():
        raise UserError(f"There is no run folder or exported model {path}.")
    with checking(path):
        text, weights = (_from_program if zipfile.is_zipfile(path) else _from_onnx)(path)
        fields = json.loads(text)
        if fields["format"] > storage.FORMAT:
            raise storage.newer_format(path, fields["format"])
        saved = SavedModel.of(fields, weights, lent.model)
        lent.require_trusted({"model.name": saved.settings.name}, path)
        # The file lacks the weights that no answer depends on, and has constants beside them.
        usual = saved.skeleton().state_dict()
        weights = {name: own for name, own in weights.items() if name in (*usual, "offsets")}
        saved = replace(saved, weights=usual | weights)
        trained = Trained(saved, saved.build(), DataSettings(**fields["data"])).checked()
        if not difference(trained.probe(), torch.tensor(fields["probe"])) <= 10 * TOLERANCE:
            raise UserError(f"{path} was changed after it was exported. Export it again.")
    return trained


def _from_onnx(path: Path) -> tuple[str | bytes, Tensors]:
    onnx = import_extra("onnx", "onnx")
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError:
        raise _not_ours(path) from None
    if not (text := {own.key: own.value for own in model.metadata_props}.get(KEY)):
        raise _not_ours(path)
    return text, {
        own.name.removeprefix(INSIDE + _NETWORK): torch.tensor(onnx.numpy_helper.to_array(own))
        for own in model.graph.initializer
        if own.name.startswith(INSIDE + _NETWORK) and not own.external_data
    }


def _from_program(path: Path) -> tuple[str | bytes, Tensors]:
    with zipfile.ZipFile(path) as archive:
        root, weights = next(zipfile.Path(archive).iterdir()), {}
        listed = root / "data/weights/model_weights_config.json"
        if not ((root / "extra" / KEY).exists() and listed.exists()):
            raise _not_ours(path)
        for name, entry in json.loads(listed.read_bytes())["config"].items():
            if name.startswith(_NETWORK):
                meta, content = entry["tensor_meta"], (listed.parent / entry["path_name"])
                values = torch.tensor(np.frombuffer(content.read_bytes(), np.uint8))
                sizes, strides = ([n["as_int"] for n in meta[key]] for key in ("sizes", "strides"))
                weights[name.removeprefix(_NETWORK)] = values.view(
                    _PT2_TYPES[meta["dtype"]]
                ).as_strided(sizes, strides, meta["storage_offset"]["as_int"])
        return (root / "extra" / KEY).read_bytes(), weights


def _not_ours(path: Path) -> UserError:
    return UserError(
        f"{path} has no description by `fl-debias export` that can be read. Give its run folder, "
        "or in Python the model as an nn.Module."
    )
