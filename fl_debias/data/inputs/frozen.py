"""Images and texts as the features of a frozen pretrained model, each computed once."""

import hashlib
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import joblib
import numpy as np
import torch
from torch import Tensor

from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.backbones.backbone import CPU, OPENED, Backbone
from fl_debias.data.backbones.cache import FeatureCache
from fl_debias.data.dataset import Array, Fetch, RawInputs
from fl_debias.data.inputs.joined import main_encoding, main_inputs
from fl_debias.data.partition.shift import Shifted
from fl_debias.data.settings import DataSettings

_ROWS_AT_ONCE = {"cpu": 4, "cuda": 32}
_MOST_THREADS = 8


class Frozen:
    def __init__(self, inputs: Any, data: DataSettings) -> None:
        self.inputs, self.data = inputs, data
        self._keys: dict[int, bytes] = {}
        self._known: dict[Backbone, dict[int, Array]] = {}  # by row

    def __len__(self) -> int:
        return len(self.inputs)

    def content(self, row: int) -> bytes:
        if row not in self._keys:
            self._keys[row] = hashlib.sha256(self.inputs.content(row)).digest()
        return self._keys[row]

    def describe(self, rows: Array) -> Json:
        backbone = Backbone.named(self.data, reads_texts=hasattr(self.inputs, "texts"))
        return backbone.encoding() | {"kind": "frozen"}

    def encoder(self, encoding: Json) -> Fetch:
        backbone = Backbone.of(encoding)
        if OPENED in encoding:
            return lambda rows: backbone.stacked(
                [self._prepared(backbone, r) for r in rows.tolist()]
            )

        def fetch(rows: Tensor) -> Tensor:
            self.compute(backbone, rows.tolist())
            known = self._known[backbone]
            features = np.array([known[row] for row in rows.tolist()], np.float32)
            return torch.from_numpy(features).view(len(rows), *encoding["shape"])

        return fetch

    def compute(
        self, backbone: Backbone, rows: list[int], device: torch.device = CPU, share: float = 1.0
    ) -> None:
        """The features of this `share` of the `rows` that no earlier run has met."""
        known = self._known.setdefault(backbone, {})
        if not (rows := [row for row in rows if row not in known]):
            return
        cache = FeatureCache(self.data.cache, backbone.digest)
        found = cache.read([self.content(row) for row in rows])
        known |= {row: own for row, own in zip(rows, found, strict=True) if own is not None}
        if not (rows := [row for row in rows if row not in known]):
            return

        def work(batch: list[int]) -> None:
            features = backbone.features([self._prepared(backbone, row) for row in batch], device)
            cache.write(dict(zip(map(self.content, batch), features, strict=True)))
            known.update(zip(batch, features, strict=True))

        size = _ROWS_AT_ONCE[device.type]
        if backbone.reads_texts:  # those of one length need no padding
            size, texts = 4 * size, self.inputs.texts
            rows.sort(key=lambda row: (row // 2048, len(texts[row])))
        # Threads share out whole batches, so that no result depends on the number of cores.
        batches = [rows[at : at + size] for at in range(0, len(rows), size)]
        threads = min(max(1, joblib.cpu_count() // torch.get_num_threads()), _MOST_THREADS)
        backbone.loaded(device)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, batches[: math.ceil(share * len(batches) / threads) * threads]))

    def _prepared(self, backbone: Backbone, row: int) -> Tensor:
        if backbone.reads_texts:
            return backbone.pieces_of(self.inputs.texts[row])
        return backbone.slices_of(self.inputs.slices(row, backbone.size))


def frozen(inputs: RawInputs, data: DataSettings) -> RawInputs:
    if data.backbone is None:
        return inputs
    if not (hasattr(inputs, "texts") or hasattr(inputs, "slices")):
        raise UserError(f"The pretrained model {data.backbone} needs images or texts.")
    return Frozen(inputs, data)


def compute_features(
    inputs: RawInputs, encoding: Json, rows: list[int], device: torch.device, share: float = 1.0
) -> None:
    """Ahead of their use, which would compute them on the CPU, and without a word."""
    found = main_inputs(inputs.inputs if isinstance(inputs, Shifted) else inputs)
    if isinstance(found, Frozen):
        found.compute(Backbone.of(main_encoding(encoding)), rows, device, share)


def frozen_encoding(descriptions: Mapping[str, Json], data: DataSettings) -> Json:
    (witness, usual), *others = descriptions.items()
    for client, own in others:
        if Backbone.of(own) != Backbone.of(usual):
            raise UserError(
                f"Clients '{client}' and '{witness}' hold different files of the pretrained model "
                f"{data.backbone}. Give every site the same folder, or run `hf download` at both."
            )
    if usual["backbone"]["name"] != data.backbone:
        raise UserError(f"Client '{witness}' uses another pretrained model than {data.backbone}.")
    return Backbone.of(usual).encoding()
