"""Texts as model inputs: token ids for a transformer, or else a bag of words."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fl_debias.base.errors import UserError
from fl_debias.base.imports import import_extra
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array, Fetch
from fl_debias.data.inputs.aggregates import commonest
from fl_debias.data.settings import DataSettings

VOCABULARY = 5000
# A word leaves a client only if this many of its training texts hold it.
MIN_TEXTS = 3
# Thai, Lao, Myanmar, Khmer, Japanese and Chinese put no spaces between words.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"


def words(text: str, rules: int) -> set[str]:
    """Words with their vowel signs, symbols such as emoji, and pairs of unspaced characters."""
    if rules == 1 or text.isascii():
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
        return import_extra("transformers", "text").AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the tokenizer '{name}': {error}") from error


@dataclass(frozen=True)
class Texts:
    texts: Sequence[str]
    tokenizer: str | None
    rules: int

    def describe(self, rows: Array) -> Json:
        if self.tokenizer:
            return {"kind": "text"}
        counts = Counter(word for row in rows for word in words(self.texts[row], self.rules))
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

        @cache
        def positions(row: int) -> list[int]:
            found = words(self.texts[row], encoding.get("rules", 1))
            return [position[word] for word in found if word in position]

        def fetch(rows: Tensor) -> Tensor:
            bags = torch.zeros(len(rows), len(position))
            for bag, row in zip(bags.numpy(), rows.tolist(), strict=True):
                bag[positions(row)] = 1
            return bags

        return fetch


def text_encoding(descriptions: Mapping[str, Json], settings: DataSettings) -> Json:
    if settings.tokenizer:
        return {"kind": "text", "shape": [settings.max_tokens], "tokenizer": settings.tokenizer}
    counts: Counter[str] = Counter()
    for description in descriptions.values():
        counts.update(description["words"])
    if not counts:
        raise UserError(f"No word occurs in {MIN_TEXTS} training texts of one client.")
    vocabulary = commonest(counts, VOCABULARY)
    encoding = {"kind": "text", "shape": [len(vocabulary)], "vocabulary": vocabulary}
    return encoding | ({"rules": settings.rules} if settings.rules > 1 else {})
