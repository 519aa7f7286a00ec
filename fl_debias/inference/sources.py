"""What `predict` is given, as the inputs of a run's model, with notes on what looks wrong."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array, RawInputs
from fl_debias.data.inputs.arrays import Numbers, as_numbers, read_npz
from fl_debias.data.inputs.folders import images_in, on_unused
from fl_debias.data.inputs.given import Given, as_input
from fl_debias.data.inputs.images import SUFFIXES, image_files
from fl_debias.data.inputs.pixels import Pixels
from fl_debias.data.inputs.tabular import MAX_DEVIATIONS, Tabular
from fl_debias.data.inputs.text import Texts, words
from fl_debias.data.own.forms import listed_images, read_table
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables import typed
from fl_debias.data.tables.cells import MISSING, Cells
from fl_debias.data.tables.sheets import MissingSheet
from fl_debias.data.tables.table import Table, header_key

Read = tuple[RawInputs, int | list[str]]  # with the number of rows, or their names


class Reader:
    def __init__(self, encoding: Json, data: DataSettings) -> None:
        self.encoding, self.data, self.notes = encoding, data, list[str]()
        self.table: Table | None = None  # the input's columns, if it has any

    def read(self, source: Any) -> Read:
        if isinstance(source, str | PathLike):
            return self._file(Path(source).expanduser().resolve())
        if not hasattr(source, "__len__") or isinstance(source, Mapping):
            raise UserError(f"Cannot predict a {type(source).__name__}. Give a list of rows.")
        if len(source) == 0:
            raise UserError("There are no rows to predict.")
        if typed.is_frame(source):
            return self._table(typed.from_frame(source))
        if isinstance(source, torch.Tensor):
            source = source.detach().cpu()
            source = (source.float() if source.dtype == torch.bfloat16 else source).numpy()
        first = next(iter(source))
        if isinstance(first, Mapping):
            return self._table(typed.from_rows(source))
        if self.encoding.get("given"):
            return self._given(source if isinstance(first, tuple) else [(x,) for x in source])
        if self.encoding["kind"] == "text":
            if not isinstance(first, str):
                raise UserError("This model reads texts: give a list of strings, or a table.")
            return self._table(typed.from_rows([{self._text_column: text} for text in source]))
        if self.encoding["kind"] == "table":
            return self._table(
                self._in_file_order(np.asarray(source, getattr(source, "dtype", object)))
            )
        try:
            array = np.asarray(source)
        except ValueError as error:
            raise UserError(f"The inputs differ in their shapes: {error}") from error
        if self.data.name == "arrays":
            return self._numbers(as_numbers(array, "The input"))
        return self._pixels(array)

    @property
    def _text_column(self) -> str:
        return self.data.text or "comment_text"

    def _file(self, path: Path) -> Read:
        encoding, data = self.encoding, self.data
        if encoding.get("given"):
            raise UserError(
                "This run's Dataset prepared its inputs. Predict on such inputs, in Python."
            )
        if data.name == "arrays":
            numbers, self.table = read_npz(path)
            return self._numbers(numbers)
        if encoding["kind"] == "image" and (path.is_dir() or path.suffix.lower() in SUFFIXES):
            files, root = (images_in(path), path) if path.is_dir() else ([path], path.parent)
            if not files:
                raise UserError(f"{path} holds no images.")
            self.notes += on_unused(path, files) if path.is_dir() else []
            inputs = image_files(files, encoding["shape"][1], None, data.pixel_range)
            return inputs, [str(file.relative_to(root)) for file in files]
        expected = [*encoding.get("numeric", ()), *encoding.get("categorical", ())]
        expected = expected or [data.image or self._text_column]
        if data.encoding:  # a new file need not be saved as the training file was
            data = data.model_copy(update={"encoding": f"{data.encoding},utf_8"})
        with contextlib.suppress(MissingSheet):
            return self._table(read_table(path, data, expected))
        return self._table(read_table(path, data.model_copy(update={"sheet": None}), expected))

    def _table(self, table: Table) -> Read:
        encoding, data, self.table = self.encoding, self.data, table
        self.notes += [n for n in table.notes if re.search(r"^Warning|read as (?!utf)\w+, with", n)]
        if table.blank:
            self.notes.append(
                f"{len(table.blank):,} blank rows, from {table.unit} {table.blank[0]}, get no "
                "prediction and no row number."
            )
        if encoding["kind"] == "table":
            return self._features(table), len(table)
        if encoding["kind"] == "text":
            return self._texts(table), len(table)
        if encoding.get("given") or data.name == "arrays":
            columns = [Cells(table, name, data).numbers("point", []) for name in table.columns]
            return self.read(np.stack(columns, 1))
        column, size = data.image or "image", encoding["shape"][1]
        return listed_images(table, column, size, None, data), len(table)

    def _features(self, table: Table) -> Tabular:
        scales, known = self.encoding["numeric"], self.encoding["categorical"]
        for name in (*scales, *known):
            if (twin := table.find(f"{name} (2)")) and header_key(twin) not in scales | known:
                raise UserError(f"{table.path} has two columns named '{name}'.")
        remarks: list[str] = []
        numeric, named = ([Cells(table, n, self.data) for n in names] for names in (scales, known))
        inputs = Tabular.of(numeric, named, remarks)
        self.notes += [note for note in remarks if note.startswith("Warning")]
        blank = np.ones(len(table), bool)
        for name, scale in scales.items():
            values, column = inputs.numeric[name], f"The column '{table.header(name)}'"
            blank &= (gaps := np.isnan(values))
            if gaps.all():
                self.notes.append(f"{column} is empty, so every row gets its mean in training.")
                continue
            if gaps.any() and not scale["has_gaps"]:
                self.notes.append(f"{column} has {gaps.sum():,} missing cells, which get the mean.")
            self.notes += _on_scale(column, values[~gaps], scale["mean"], scale["deviation"])
        for name, values in known.items():
            cells, column = inputs.categorical[name], f"The column '{table.header(name)}'"
            blank &= (gaps := (np.array(cells.names) == MISSING)[cells.codes])
            if gaps.all():
                self.notes.append(f"{column} is empty.")
            elif self.encoding.get("hashed"):  # no category is known by name
                continue
            elif (unseen := ~np.isin(cells.names, values)[cells.codes]).any():
                example = cells.names[cells.codes[unseen.argmax()]]
                self.notes.append(
                    f"{column} has unseen or rare values in {unseen.sum():,} "
                    f"of {len(table):,} rows, such as '{example}'."
                )
        self._note_blank(table, blank, "are blank in every column that the model reads")
        return inputs

    def _texts(self, table: Table) -> Texts:
        texts, rules = table[self._text_column], self.encoding.get("rules", 1)
        if known := set(self.encoding.get("vocabulary", ())):
            blank = [not words(text, rules) & known for text in texts]
            self._note_blank(table, np.array(blank), "are blank or hold only unseen words")
        else:
            self._note_blank(table, np.array([not text for text in texts]), "are blank")
        return Texts(texts, self.data.tokenizer, rules)

    def _note_blank(self, table: Table, blank: Array, what: str) -> None:
        if blank.any():
            self.notes.append(
                f"{blank.sum():,} rows, from {table.place(int(blank.argmax()))}, {what}. "
                "Their predictions say nothing about them."
            )

    def _in_file_order(self, array: Array) -> Table:
        used = self.encoding["numeric"] | self.encoding["categorical"]
        names = [name for name in self.data.columns if header_key(name) in used]
        if not names:
            raise UserError("This run finds its columns by name: give a DataFrame, or dicts.")
        if array.ndim != 2 or array.shape[1] != len(names):
            raise UserError(
                f"The input has the shape {list(array.shape)}. Give a DataFrame, or rows of these "
                f"{len(names)} columns: {', '.join(names[:30])}."
            )
        columns = [(name, array[:, at].copy()) for at, name in enumerate(names)]
        return typed.from_columns(Path("the input"), columns, len(array))

    def _require_shape(self, shape: Sequence[int]) -> None:
        if list(shape) != self.encoding["shape"]:
            raise UserError(
                f"Each input has the shape {list(shape)}, not {self.encoding['shape']}."
            )

    def _given(self, items: Any) -> Read:
        for index in range(len(items)):
            x = as_input(items[index][0], f"Row {index + 1}")
            self._require_shape(x.shape)
            if self.encoding["integers"] and x.is_floating_point():
                raise UserError("This model was trained on integers, such as tokens.")
        return Given([items]), len(items)

    def _numbers(self, numbers: Numbers) -> Read:
        self._require_shape(numbers.values.shape[1:])
        scales = zip(self.encoding["mean"], self.encoding["deviation"], strict=True)
        what = "Channel" if self.encoding["kind"] == "image" else "Column"
        found = (
            note
            for at, scale in enumerate(scales)
            for note in _on_scale(f"{what} {at}", numbers.values[:, at].ravel(), *scale)
        )
        self.notes += list(found)[:5]
        return numbers, len(numbers.values)

    def _pixels(self, array: Array) -> Read:
        """Images as files hold them, since the run scales them itself."""
        images = as_numbers(array, "The input").values
        if images.ndim != 4 or images.shape[1] not in (1, 3):
            raise UserError(f"The input's shape, {list(array.shape)}, is not a batch of images.")
        white = 1 if images.dtype.kind == "f" else 255
        if images.min() < 0 or images.max() > white:
            raise UserError("Give pixels as integers from 0 to 255, or as fractions from 0 to 1.")
        _, *size = self.encoding["shape"]
        files = (images * (255 / white)).round().astype(np.uint8).transpose(0, 2, 3, 1)
        rgb = (Image.fromarray(image.repeat(3 // image.shape[2], 2)) for image in files)
        resized = [np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR)) for image in rgb]
        return Pixels(np.stack(resized)), len(resized)


def _on_scale(what: str, values: Array, mean: float, deviation: float) -> Iterator[str]:
    away = np.abs(values - mean) / deviation
    is_narrow = len(np.unique(values[:1000])) > 10 and values.std() < deviation / 20
    if is_narrow or np.median(away) > (3 if len(values) >= 10 else 5):
        yield (
            f"{what} seems to be on another scale: it lies around {np.median(values):.4g}, and "
            f"in training around {mean:.4g}, with a standard deviation of {deviation:.3g}."
        )
    elif (far := away > MAX_DEVIATIONS).any():
        yield (
            f"{what} has {far.sum():,} values far outside its scale in training, such as "
            f"{values[far][0]:.4g} beside a mean of {mean:.4g}."
        )
