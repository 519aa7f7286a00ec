"""Which of a table's columns are numbers, which are categories, and which are of no use."""

import re
from collections.abc import Sequence

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.data.inputs.tabular import MAX_CATEGORIES, Tabular
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.cells import Cells
from fl_debias.data.tables.table import Table, header_key, matching

FEW_CODES = 12  # as in 1, 2, 3+; among more numbers than this, a word is no further code
_ROW_NAME = re.compile(r"(.*_)?(id|uuid|index|key|no|nr|number|row)|unnamed.*")
_PERSON_NAME = re.compile(
    r"(patient|pat|subject|subj|participant|person|user|customer|member|student|speaker|mrn|pid)"
    r"(_?(id|no|nr|nbr|num|number|code|key|name))?"
)
_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4}|[A-Za-z]{3,9} \d\d?, \d{4})([T ]\d\d?:.*)?$"
)


def read_features(
    table: Table, headers: Sequence[str], data: DataSettings, notes: list[str]
) -> Tabular:
    forced = {table.header(name) for name in data.categorical}
    numbers = {table.header(name) for name in data.numeric}
    if both := forced & numbers:
        raise UserError(f"The column '{min(both)}' is in both data.categorical and data.numeric.")
    numeric: list[Cells] = []
    categorical: list[Cells] = []
    for header in headers:
        cells, remarks = Cells(table, header, data), list[str]()
        is_free = header not in forced | numbers
        is_numeric = holds_numbers(cells, remarks) if is_free else header in numbers
        if is_free and (reason := _why_unusable(cells, is_numeric)):
            notes.append(f"Warning: the column '{header}' is left out: {reason}.")
            continue
        (numeric if is_numeric else categorical).append(cells)
        notes += remarks if is_numeric else remarks + _on_categories(cells)
    if not numeric and not categorical:
        raise UserError(" ".join([f"{table.path} has no column to learn from.", *notes]))
    return Tabular.of(numeric, categorical, notes)


def holds_numbers(cells: Cells, notes: list[str]) -> bool:
    column, words, present = f"The column '{cells.header}'", cells.is_word, ~cells.missing
    is_current = cells.data.rules > 1
    is_mostly = cells.rows(words) < 0.2 * cells.rows(present)
    if is_current:
        is_mostly |= words.sum() <= 3 and cells.is_number.sum() > FEW_CODES
        is_mostly &= cells.is_number.any()
    if not is_mostly or (words.any() and len(words) <= FEW_CODES):
        has_digits = len(words) > FEW_CODES and matching(cells.values, r"^\pN").mean() > 0.5
        if words.any() and (cells.is_number.any() or has_digits):
            notes.append(
                f"{column} is read as categories, since it holds '{cells.first(words)[1]}'."
            )
        return False
    if is_current and (led := matching(cells.values, r"^0\d+$")).any():
        values, text = cells.parsed("point"), cells.first(led)[1]
        if np.isin(values[led], values[~led]).any():
            notes.append(
                f"{column} is read as categories: '{text}' may differ by its leading zero."
            )
            return False
        notes.append(
            f"{column} is read as numbers, though '{text}' has a leading zero. If it holds "
            "codes, list it in data.categorical."
        )
    return True


def names_people(cells: Cells) -> bool:
    """Whether the column looks like identifiers that several rows share, as visits do."""
    present, key = ~cells.missing, _name_key(cells.header)
    distinct, rows = int(present.sum()), cells.rows(present)
    if distinct <= 10 or distinct == rows:
        return False
    if _PERSON_NAME.fullmatch(key):
        return True
    if rows > 20 * distinct:
        return False
    texts = cells.values.filter(present)[:200].to_pylist()
    stems = {re.sub(r"[0-9]+$", "#", text) for text in texts}
    is_serial = len(stems) == 1 and re.fullmatch(r"[^\W\d]\D*#", min(stems))  # P001, P002, ...
    is_hash = all(re.fullmatch(r"[0-9a-f-]{12,}", text) and text.islower() for text in texts)
    return bool(re.fullmatch(r"(.*_)?(id|uuid)", key) or is_hash or (is_serial and distinct >= 30))


def _name_key(header: str) -> str:
    return header_key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", header))


def _why_unusable(cells: Cells, is_numeric: bool) -> str | None:
    present, key = ~cells.missing, _name_key(cells.header)
    distinct, rows = int(present.sum()), cells.rows(present)
    if not distinct:
        return "it is empty"
    if cells.data.rules > 1 and names_people(cells):
        return "it holds identifiers"
    if not is_numeric:
        if matching(cells.values, _DATE)[present].all():
            return "it holds dates"
        if distinct <= max(10, 0.5 * rows):
            return None
        if _ROW_NAME.fullmatch(key):
            return "it holds identifiers"
        example = cells.first(present)[1][:40]
        return f"it holds identifiers, or text that seldom repeats, such as '{example}'"
    if distinct <= 10 or not matching(cells.values, r"^\d+$")[present].all():
        return None
    is_running = distinct == rows and np.ptp(cells.parsed("point")[present]) < 2 * distinct
    is_named = key.endswith("_id") or (distinct == rows and _ROW_NAME.fullmatch(key))
    return "it holds identifiers" if is_running or is_named else None


def _on_categories(cells: Cells) -> list[str]:
    notes: list[str] = []
    column, count = f"The column '{cells.header}'", len(set(cells.names(cells.missing, notes)))
    if gaps := cells.rows(cells.missing):
        notes.append(
            f"{column} has {gaps:,} missing cells ({cells.quoted(cells.missing)}), which form a "
            "category of their own."
        )
    if count > MAX_CATEGORIES or count > max(30, len(cells.codes) / 10):
        notes.append(
            f"Warning: {column[0].lower()}{column[1:]} has {count:,} categories, and the rare ones "
            f"are coded alike. If it says whose row it is, set data.group={cells.header}."
        )
    return notes
