"""Texts as model inputs: token ids for a transformer, or else a bag of words."""

import itertools
import json
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.backbones.networks import quiet_transformers
from fl_debias.data.dataset import Array, Fetch
from fl_debias.data.inputs.aggregates import commonest
from fl_debias.data.settings import DataSettings

VOCABULARY = 5000
MIN_TEXTS = 3  # of one client, for a word to get an input of its own
BUCKETS = 4096  # where no word may leave a client, each is hashed to one of so many inputs
# Thai, Lao, Myanmar, Khmer, Japanese and Chinese put no spaces between words.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"


def words(text: str, unicode_words: bool) -> set[str]:
    """Words with their vowel signs, symbols such as emoji, and pairs of unspaced characters."""
    if not unicode_words or text.isascii():
        return set(re.findall(r"\w{1,40}", text.casefold()))
    text = unicodedata.normalize("NFKC", text).casefold()
    found = set(_word().findall(re.sub(f"[{UNSPACED}\ufe0f]", " ", text)))
    for run in re.findall(f"[{UNSPACED}]+", text):
        found.update(run, map("".join, itertools.pairwise(run)))
    return found


@cache
def _word() -> re.Pattern[str]:
    def among(*categories: str) -> str:
        every = map(chr, range(128, 0x20000))
        return "".join(c for c in every if unicodedata.category(c) in categories)

    return re.compile(rf"\w[\w{among('Mn', 'Mc')}]{{0,39}}|[{among('So', 'Sc', 'Sm')}]")


@cache
def load_tokenizer(name: str) -> Any:
    try:
        return quiet_transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the tokenizer '{name}': {error}") from error


@dataclass(frozen=True)
class Texts:
    texts: Sequence[str]
    tokenizer: str | None
    unicode_words: bool

    def __len__(self) -> int:
        return len(self.texts)

    def content(self, row: int) -> bytes:
        return json.dumps(self.texts[row]).encode()

    def describe(self, rows: Array) -> Json:
        if self.tokenizer:
            return {"kind": "text"}
        counts = Counter(word for row in rows for word in self._words(row))
        common = commonest(counts, 4 * VOCABULARY)
        return {"kind": "text", "words": {w: counts[w] for w in common if counts[w] >= MIN_TEXTS}}

    def encoder(self, encoding: Json) -> Fetch:
        return self._tokens(encoding) if "tokenizer" in encoding else self._bags(encoding)

    def _tokens(self, encoding: Json) -> Fetch:
        tokenizer = load_tokenizer(encoding["tokenizer"])

        def fetch(rows: Tensor) -> Tensor:
            batch = [self.texts[row] for row in rows.tolist()]
            encoded = tokenizer(
                batch, padding=True, truncation=True, max_length=encoding["shape"][0]
            )
            return torch.tensor(encoded["input_ids"])

        return fetch

    def _bags(self, encoding: Json) -> Fetch:
        position = {word: at for at, word in enumerate(encoding["vocabulary"])}
        (width,) = encoding["shape"]

        @cache
        def positions(row: int) -> list[int]:
            if encoding.get("hashed"):
                return [zlib.crc32(word.encode()) % width for word in self._words(row)]
            return [position[word] for word in self._words(row) if word in position]

        def fetch(rows: Tensor) -> Tensor:
            bags = torch.zeros(len(rows), width)
            for bag, row in zip(bags.numpy(), rows.tolist(), strict=True):
                bag[positions(row)] = 1
            return bags

        return fetch

    def _words(self, row: int) -> set[str]:
        return words(self.texts[row], self.unicode_words)


def text_encoding(descriptions: Mapping[str, Json], settings: DataSettings) -> Json:
    if settings.tokenizer:
        return {"kind": "text", "shape": [settings.max_tokens], "tokenizer": settings.tokenizer}
    counts: Counter[str] = Counter()
    for description in descriptions.values():
        if description.get("hashed"):
            return {"kind": "text", "shape": [BUCKETS], "vocabulary": [], "hashed": True}
        counts.update(description["words"])
    if not counts:
        raise UserError(f"No word occurs in {MIN_TEXTS} training texts of one client.")
    vocabulary = commonest(counts, VOCABULARY)
    return {"kind": "text", "shape": [len(vocabulary)], "vocabulary": vocabulary}
