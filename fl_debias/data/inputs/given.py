"""Inputs that a user's Dataset has prepared. They reach the model unscaled."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array, Fetch
from fl_debias.data.inputs.aggregates import same
from fl_debias.data.inputs.pixels import Pictures


def as_input(x: Any, where: str = "An input") -> Tensor:
    """float32, or int64 for tokens. A PIL image becomes [channels, height, width], from 0 to 1."""
    if isinstance(x, Image.Image):
        image = x if x.mode in ("L", "F") or x.mode.startswith("I") else x.convert("RGB")
        pixels = np.atleast_3d(np.asarray(image))
        white = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
        x = (pixels.astype(np.float32) / white).transpose(2, 0, 1)
    try:
        tensor = x.detach().cpu() if isinstance(x, Tensor) else torch.from_numpy(np.array(x))
    except (TypeError, ValueError, RuntimeError):
        raise UserError(
            f"{where}: x must be a tensor, an array or a PIL image, not a {type(x).__name__}."
        ) from None
    tensor = torch.atleast_1d(tensor)
    if tensor.dtype in (torch.int16, torch.int32, torch.int64):
        return tensor.long()
    if not (tensor := tensor.float()).isfinite().all():
        raise UserError(f"{where} holds NaN or infinity.")
    return tensor


class Given(Pictures):
    """Several Datasets end to end, whose items begin with the input."""

    def __init__(self, parts: Sequence[Any], encoding: Json | None = None) -> None:
        """With a model's `encoding`, each input is checked against it."""
        self.parts, self.starts = parts, [0, *itertools.accumulate(map(len, parts))]
        for row in range(len(self)) if encoding and encoding.get("given") else ():
            _require_alike(self[row], encoding or {})

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, row: int) -> Tensor:
        part = bisect.bisect_right(self.starts, row) - 1
        return as_input(self.parts[part][row - self.starts[part]][0], f"Item {row}")

    def content(self, row: int) -> bytes:
        if (content := self[row].numpy().tobytes()) != self[row].numpy().tobytes():
            raise UserError(
                "The Dataset changes its items at random, so they cannot be told by their content, "
                "as privacy.epsilon and a pretrained model need. Move those changes to "
                "train.augment=module:function."
            )
        return content

    def slices(self, row: int, side: int) -> Array:
        x = self[row]
        if x.ndim not in (3, 4) or len(x) not in (1, 3) or x.min() < 0 or x.max() > 1:
            raise UserError(
                f"Item {row}: a pretrained model scales images itself, so give PIL images, or "
                "tensors from 0 to 1 with their channels first. Or set model.pretrained=false."
            )
        return x.float().reshape(len(x), -1, *x.shape[-2:]).permute(1, 2, 3, 0).numpy()

    def describe(self, rows: Array) -> Json:
        x = self[0]
        is_bytes = str(getattr(self.parts[0][0][0], "dtype", "")).endswith("uint8")
        integers = not x.is_floating_point()
        return {"kind": "given", "shape": list(x.shape), "integers": integers, "bytes": is_bytes}

    def encoder(self, encoding: Json) -> Fetch:
        dtype = torch.long if encoding["integers"] else torch.float32

        def fetch(rows: Tensor) -> Tensor:
            batch = [self[row] for row in rows.tolist()]
            return (torch.stack(batch) if batch else torch.empty(0, *encoding["shape"])).to(dtype)

        return fetch


def is_image(shape: Sequence[int], integers: bool) -> bool:
    return len(shape) == 3 and shape[0] <= 4 and not integers


def agree_given(descriptions: Mapping[str, Json]) -> Json:
    shape = same(descriptions, "input shape", lambda d: d["shape"])
    integers = same(descriptions, "use of integers", lambda d: d["integers"])
    encoding = {"kind": "vector", "shape": shape, "given": True, "integers": integers}
    if not is_image(shape, integers):
        return encoding
    is_bytes = same(descriptions, "use of bytes for pixels", lambda d: d["bytes"])
    return encoding | {"kind": "image", "bytes": is_bytes}


def _require_alike(x: Tensor, encoding: Json) -> None:
    if list(x.shape) != encoding["shape"]:
        raise UserError(f"Each input has the shape {list(x.shape)}, not {encoding['shape']}.")
    if encoding["integers"] and x.is_floating_point():
        raise UserError("This model was trained on integers, such as tokens.")
    if encoding.get("bytes") and (x % 1).any() and x.max() <= 1:
        raise UserError("This model was trained on pixels from 0 to 255, not on fractions.")
