"""Predict with an exported model. It needs numpy and onnxruntime, and not fl-debias.

    python predict_with_onnx.py model.onnx rows.csv
    python predict_with_onnx.py model.onnx one.png other.png

Images also need Pillow, and texts for a pretrained model need tokenizers.
"""

import csv
import hashlib
import json
import re
import sys
from datetime import date

import numpy as np
import onnxruntime

WORDS = {"yes": 1, "true": 1, "no": 0, "false": 0} | dict.fromkeys(("", "na", "n/a", "?"), np.nan)


def number(cell):
    cell = cell.strip().casefold()
    if re.fullmatch(r"\d{4}-\d\d-\d\d", cell):
        return (date.fromisoformat(cell) - date(1899, 12, 30)).days
    return float(cell[:-1]) / 100 if cell.endswith("%") else float(WORDS.get(cell, cell))


def hashed(cell, column):
    """For a column whose categories the sites did not name."""
    key = json.dumps([0, column, " ".join(cell.casefold().split()) or "(missing)"])
    return np.array([int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]) // 2 % 1024])


def tokens(text, wanted):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(wanted["tokenizer"])
    tokenizer.enable_truncation(wanted["piece"])
    tokenizer.no_padding()
    first = tokenizer.encode(text)
    pieces = [piece.ids for piece in (first, *first.overflowing)]
    return np.array([[ids + [-1] * (len(first.ids) - len(ids)) for ids in pieces]])


def image(path, wanted):
    from PIL import Image

    picture = Image.open(path).convert("RGB")
    if "mean" not in wanted:  # a pretrained model resizes and scales it itself
        return np.asarray(picture)[None]
    channels, height, width = wanted["shape"]
    planes = (plane.convert("F") for plane in picture.split())
    pixels = np.dstack([own.resize((width, height), Image.BILINEAR) for own in planes]) / 255
    pixels = pixels if channels == 3 else pixels.mean(2, keepdims=True)
    return ((pixels - wanted["mean"]) / wanted["deviation"]).transpose(2, 0, 1)[None]


def feeds(about, paths):
    """The model's inputs by name, for one row at a time."""
    if not paths[0].endswith(".csv"):
        ((name, wanted),) = about["inputs"].items()
        yield from ({name: image(path, wanted).astype(wanted["type"])} for path in paths)
        return
    with open(paths[0], newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            row, feed = {header.strip().casefold(): cell for header, cell in row.items()}, {}
            for name, wanted in about["inputs"].items():
                if "tokenizer" in wanted:
                    feed[name] = tokens(row[about["data"]["text"].casefold()], wanted)
                elif "categories" in wanted:
                    feed[name] = np.array([row[name.casefold()]], object)
                elif "hashed_as" in wanted:
                    feed[name] = hashed(row[name.casefold()], wanted["hashed_as"])
                else:
                    feed[name] = np.array([number(row[name.casefold()])], wanted["type"])
            yield feed


def main(model, *paths):
    session = onnxruntime.InferenceSession(model)
    about = json.loads(session.get_modelmeta().custom_metadata_map["fl_debias.json"])
    names = ["prediction", "probabilities"] if about["classes"] else ["prediction"]
    for feed in feeds(about, paths):
        outputs = zip(names, session.run(names, feed), strict=True)
        print(json.dumps({name: values.tolist()[0] for name, values in outputs}))


if __name__ == "__main__":
    main(*sys.argv[1:])
