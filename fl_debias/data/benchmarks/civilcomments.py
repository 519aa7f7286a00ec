"""CivilComments, in the WILDS layout: is a comment toxic, and does it mention an identity?"""

import numpy as np

from fl_debias.data.dataset import Array, Column, Dataset
from fl_debias.data.inputs.text import Texts
from fl_debias.data.own.roles import read_splits
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.delimited import read_csv
from fl_debias.data.tables.table import Table

FILE = "all_data_with_identities.csv"
IDENTITIES = "male female LGBTQ black white christian muslim other_religions".split()  # noqa: SIM905


def civilcomments(settings: DataSettings, rng: np.random.Generator) -> Dataset:
    path = settings.path
    if path is None or not path.is_file():
        path = settings.folder_holding(FILE, inside="civilcomments_v1.0") / FILE
    table = read_csv(path, ("comment_text", "toxicity", "split"), settings)
    mentions = np.max([_majority(table, identity) for identity in IDENTITIES], axis=0)
    empty = table["comment_text"].count("")
    return Dataset(
        Texts(table["comment_text"], settings.tokenizer, settings.parsing.unicode_words),
        Column(["not toxic", "toxic"], _majority(table, "toxicity", required=True)),
        {"identity": Column(["none mentioned", "mentioned"], mentions)},
        read_splits(table, "split"),
        notes=[f"{empty} comments are empty; they are kept."] if empty else [],
    )


def _majority(table: Table, column: str, required: bool = False) -> Array:
    """Whether half of the raters or more said so. An unrated identity is not mentioned."""
    shares = np.empty(len(table))
    for row, cell in enumerate(table[column]):
        try:
            shares[row] = float(cell.replace(",", ".") if cell or required else 0)
        except ValueError:
            raise table.error(row, f"{column} is '{cell}', not a number.") from None
    return (shares >= 0.5).astype(np.int64)
