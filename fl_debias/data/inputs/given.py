"""Inputs that a user's Dataset has prepared. They reach the model unscaled."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array, Fetch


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


class Given:
    """Several Datasets end to end, whose items begin with the input."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts, self.starts = parts, [0, *itertools.accumulate(map(len, parts))]

    def __getitem__(self, row: int) -> Tensor:
        part = bisect.bisect_right(self.starts, row) - 1
        return as_input(self.parts[part][row - self.starts[part]][0], f"Item {row}")

    def describe(self, rows: Array) -> Json:
        x = self[0]
        return {"kind": "given", "shape": list(x.shape), "integers": not x.is_floating_point()}

    def encoder(self, encoding: Json) -> Fetch:
        dtype = torch.long if encoding["integers"] else torch.float32

        def fetch(rows: Tensor) -> Tensor:
            batch = [self[row] for row in rows.tolist()]
            return (torch.stack(batch) if batch else torch.empty(0, *encoding["shape"])).to(dtype)

        return fetch


def given_encoding(shape: list[int], integers: bool) -> Json:
    is_image = len(shape) == 3 and shape[0] <= 4 and not integers
    kind = "image" if is_image else "vector"
    return {"kind": kind, "shape": shape, "given": True, "integers": integers}
