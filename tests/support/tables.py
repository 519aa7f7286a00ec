"""Tables read without a run around them."""

from pathlib import Path

import pandas as pd
import torch

from fl_debias.data.inputs.tabular import table_encoding
from fl_debias.data.own.features import read_features
from fl_debias.data.own.known import read_known
from fl_debias.data.own.listing import free_headers, read_rows, settle
from fl_debias.data.settings import DataSettings, SiteDataSettings
from fl_debias.data.tables.read import expected_columns, read_table

ROWS = 240
AGES = [20 + row * 7 % 53 for row in range(ROWS)]


def frame(**columns):
    """Short columns are repeated."""
    columns = {"age": AGES, "label": [n // 7 % 2 for n in range(ROWS)]} | columns
    return pd.DataFrame({n: [c[row % len(c)] for row in range(ROWS)] for n, c in columns.items()})


def table_of(source, data):
    source = Path(source).resolve() if isinstance(source, str) else source
    return read_table(source, data, expected_columns(data))


class Read:
    def __init__(self, source, **settings):
        data = (SiteDataSettings if "mapping" in settings else DataSettings)(**settings)
        table = table_of(source, data)
        self.data = data = data.model_copy(
            update={key.removeprefix("data."): v for key, v in settle(table, data).items()}
        )
        self.dataset = read_rows(
            table, data, lambda t, notes: read_features(t, free_headers(t, data), data, notes)
        )
        self.inputs, self.notes = self.dataset.inputs, " ".join(self.dataset.notes)
        self.numeric = self.inputs.numeric

    @property
    def encoding(self):
        rows = (self.dataset.labels.codes >= 0).nonzero()[0]
        return table_encoding({"all": self.inputs.describe(rows)}, self.data)

    def known(self, source):
        """New rows, as `predict` reads them."""
        source = pd.DataFrame(source) if isinstance(source, dict) else source
        return read_known(table_of(source, self.data), self.encoding, self.data, [])

    def encoded(self, inputs):
        return inputs.encoder(self.encoding)(torch.arange(len(inputs)))
