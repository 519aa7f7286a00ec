"""What an export puts before the network, so that it takes inputs as their owner holds them."""

import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors
from fl_debias.data.backbones import networks
from fl_debias.data.backbones.backbone import OPENED, Backbone
from fl_debias.data.dataset import Schema
from fl_debias.data.inputs.joined import COLUMNS, MAIN
from fl_debias.data.inputs.tabular import SLOTS, coded_numbers, is_hashed
from fl_debias.data.own.features import categories_of
from fl_debias.data.own.known import as_trained
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables import typed
from fl_debias.data.tables.cells import MARKERS, Cells, for_column
from fl_debias.data.tables.table import header_key
from fl_debias.models.build import example_inputs

PLAIN = "inputs"  # the name of an input that goes to the network as it is
_NUMBER = "a number, or NaN. Yes is 1 and no 0, 25% is 0.25, and a date is days since 1899-12-30"
_SPELLINGS = (*MARKERS, "true", "false", "yes", "no", "y", "n", "1", "0")


class Front(nn.Module):
    """The caller prepares the input. `inputs` says how, for each name: it goes into the file."""

    def __init__(self, encoding: Json, data: DataSettings) -> None:
        super().__init__()
        self.encoding, self.data = encoding, data

    @property
    def inputs(self) -> dict[str, Json]:
        encoding, how = self.encoding, "as the model got them in training"
        if "tokenizer" in encoding:
            how = f"ids from the tokenizer {encoding['tokenizer']}, padded"
        elif encoding["kind"] == "text":
            place = "zlib.crc32(word.encode()) % size" if encoding.get("hashed") else "its place"
            how = f"for each case-folded word of the text, a 1 at {place} in the vocabulary"
        elif "mean" in encoding:
            how = "images, resized bilinearly, as (pixel / 255 - mean) / deviation"
        given = {k: encoding[k] for k in ("shape", "mean", "deviation") if k in encoding}
        return {PLAIN: {"how": how} | given}

    def example(self, rows: int) -> Tensors:
        return {PLAIN: example_inputs(Schema([], {}, self.encoding), rows)}

    def free_axes(self, name: str) -> tuple[int, ...]:
        return (0, 1) if "tokenizer" in self.encoding else (0,)

    def forward(self, inputs: Tensors) -> Tensor:
        return inputs[PLAIN]


class Arrays(Front):
    @property
    def inputs(self) -> dict[str, Json]:
        return {"x": {"how": "unscaled, with any channels first", "shape": self.encoding["shape"]}}

    def example(self, rows: int) -> Tensors:
        mean, deviation = self._scales(x := super().example(rows)[PLAIN].double())
        return {"x": x * deviation + mean}

    def forward(self, inputs: Tensors) -> Tensor:
        mean, deviation = self._scales(inputs["x"])
        return ((inputs["x"] - mean) / deviation).float()

    def _scales(self, x: Tensor) -> list[Tensor]:
        spread = (-1, *[1] * (x.dim() - 2))
        return [x.new_tensor(self.encoding[key]).view(spread) for key in ("mean", "deviation")]


class Columns(Front):
    """A category comes as its place in the list. An ONNX file finds that place by `patterns`."""

    def __init__(self, encoding: Json, data: DataSettings) -> None:
        super().__init__(encoding, data)
        headers = {header_key(header): header for header in data.columns}
        self.numeric, self.named = (
            {headers.get(key, key): key for key in encoding[sort]}
            for sort in ("numeric", "categorical")
        )

    @property
    def inputs(self) -> dict[str, Json]:
        inputs = {}
        for name, key in self.numeric.items():
            written = self.encoding.get("readings", {}).get(key, [])
            inputs[name] = {"how": _NUMBER, "written": written}
        for name, key in self.named.items():
            if is_hashed(self.encoding, key):
                text = f'json.dumps([0, "{key}", category.casefold()])'
                how = f"the first 8 bytes of the SHA-256 of {text}, halved, modulo {SLOTS**2}"
                inputs[name] = {"how": how, "hashed_as": key}
            else:
                known = self.encoding["categorical"][key]
                how = "a category: in a .pt2 file its place in the list, or -1 for any other"
                inputs[name] = {"how": how, "categories": known, "patterns": self._patterns(key)}
        return inputs

    def example(self, rows: int) -> Tensors:
        example, spread = {}, torch.linspace(-2, 2, rows).double()
        for at, (name, key) in enumerate(self.numeric.items()):
            scale = self.encoding["numeric"][key]
            example[name] = scale["mean"] + scale["deviation"] * spread.roll(at)
            example[name][at % rows] = torch.nan
        for at, (name, key) in enumerate(self.named.items()):
            example[name] = (torch.arange(rows) + at) % (len(self.encoding["categorical"][key]) + 1)
        return example

    def forward(self, inputs: Tensors) -> Tensor:
        parts = []
        for name, key in self.numeric.items():
            values = inputs[name].double()
            for code in self._codes_for_missing(key):
                values = torch.where(values == code, torch.nan, values)
            parts.append(coded_numbers(values, self.encoding["numeric"][key]).float())
        for name, key in self.named.items():
            codes = inputs[name][:, None]
            if is_hashed(self.encoding, key):
                parts += [own == torch.arange(SLOTS) for own in (codes // SLOTS, codes % SLOTS)]
            elif known := self.encoding["categorical"][key]:
                parts.append(codes == torch.arange(len(known)))
        return torch.cat([part.float() for part in parts], 1)

    def _codes_for_missing(self, key: str) -> list[float]:
        codes = for_column(as_trained(self.data, self.encoding).missing, key)
        return [float(code) for code in codes if re.fullmatch(r"-?\d+(\.\d+)?", code)]

    def _patterns(self, key: str) -> list[str]:
        """For each category, its spellings. The table's reader says which those are."""
        known = self.encoding["categorical"][key]
        texts = list(dict.fromkeys([*known, *_SPELLINGS, *for_column(self.data.missing, key)]))
        table = typed.from_columns(Path(key), [(key, np.array(texts, object))], len(texts))
        read = categories_of(Cells(table, key, self.data))
        spellings: dict[str, list[str]] = {name: [] for name in known}
        for text, name in zip(texts, np.array(read.names)[read.codes], strict=True):
            spellings.get(name, []).append(_pattern(text))
        return [rf"(?i)\s*({'|'.join(own or [_pattern(n)])})\s*" for n, own in spellings.items()]


def _pattern(text: str) -> str:
    """In the syntax that RE2 and Python share."""
    alike = {" ": r"\s+", "'": "['\u2018\u2019]", "-": "[-\u2010\u2013\u2014\u2212]"}
    pattern = "".join(alike.get(c) or (re.escape(c) if c.isascii() else c) for c in text)
    pattern = pattern.replace("ss", "(ss|ß)")  # folding the case has made them one
    return pattern + "([.,]00?)?" * bool(re.fullmatch(r"-?[0-9]+", text))


class HeldColumns(Front):
    """For a model that was trained elsewhere on a table's plain numbers."""

    @property
    def inputs(self) -> dict[str, Json]:
        return {name: {"how": "a number"} for name in self.data.columns}

    def example(self, rows: int) -> Tensors:
        columns = super().example(rows)[PLAIN].double().T.contiguous()
        return {name: own.clone() for name, own in zip(self.data.columns, columns, strict=True)}

    def forward(self, inputs: Tensors) -> Tensor:
        return torch.stack([inputs[name] for name in self.data.columns], 1).float()


class Pretrained(Front):
    def __init__(self, encoding: Json, data: DataSettings) -> None:
        super().__init__(encoding, data)
        self.backbone = Backbone.of(encoding)
        self.name = "tokens" if self.backbone.reads_texts else "pixels"
        self.frozen = nn.Identity() if OPENED in encoding else self.backbone.network()

    @property
    def inputs(self) -> dict[str, Json]:
        if not self.backbone.reads_texts:
            return {self.name: {"how": "RGB images of any size, as [rows, height, width, 3]"}}
        how = "[rows, pieces, tokens]: each text in pieces of at most `piece` tokens, padded"
        return {self.name: {"how": how} | self.backbone.preparation()}

    def example(self, rows: int) -> Tensors:
        generator = torch.Generator().manual_seed(0)
        if self.backbone.reads_texts:
            shape = rows, rows // 2, min(rows + 1, self.backbone.size)
            return {self.name: torch.randint(-1, 5, shape, generator=generator)}
        shape = rows, self.backbone.size + 5 * rows, self.backbone.size // 2 + rows
        return {self.name: torch.randint(256, (*shape, 3), generator=generator).byte()}

    def free_axes(self, name: str) -> tuple[int, ...]:
        return 0, 1, 2

    def forward(self, inputs: Tensors) -> Tensor:
        own = inputs[self.name]
        if not self.backbone.reads_texts:
            own = networks.resized(own.float() / 255, self.backbone.size)
        return self.frozen(own)


class Both(Front):
    def __init__(self, encoding: Json, data: DataSettings) -> None:
        super().__init__(encoding, data)
        self.main, self.columns = (front_of(encoding["parts"][n], data) for n in (MAIN, COLUMNS))

    @property
    def inputs(self) -> dict[str, Json]:
        return self.main.inputs | self.columns.inputs

    def example(self, rows: int) -> Tensors:
        return self.main.example(rows) | self.columns.example(rows)

    def free_axes(self, name: str) -> tuple[int, ...]:
        return self.main.free_axes(name) if name in self.main.example(2) else (0,)

    def forward(self, inputs: Tensors) -> Tensor:
        main, cells = self.main(inputs), self.columns(inputs)
        if main.dim() == 4:
            cells = cells[:, :, None, None].expand(-1, -1, *main.shape[2:])
        return torch.cat([main, cells], 1)


def front_of(encoding: Json, data: DataSettings) -> Front:
    for key, kind in (("parts", Both), ("backbone", Pretrained), ("numeric", Columns)):
        if key in encoding:
            return kind(encoding, data)
    if encoding.get("given"):
        return (HeldColumns if data.columns else Front)(encoding, data)
    return (Arrays if data.name == "arrays" else Front)(encoding, data)
