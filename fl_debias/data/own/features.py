"""Which of a table's columns are numbers, which are categories, and which are of no use."""

import re
from collections.abc import Sequence

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Array, Column
from fl_debias.data.inputs.tabular import MAX_CATEGORIES, Tabular
from fl_debias.data.inputs.text import UNSPACED
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.cells import Cells, decimal_style
from fl_debias.data.tables.measures import second_unit
from fl_debias.data.tables.missing import FEW_CODES, MARKERS
from fl_debias.data.tables.table import SAMPLE, Table, header_key, matching

_ROW_NAME = re.compile(r"(.*_)?(id|uuid|index|key|no|nr|number|row)|unnamed.*")
_PERSON = (
    r"patient|pat|subject|subj|participant|person|user|customer|member|student|speaker|mrn|pid"
)
_NUMBERED = r"_?(id|no|nr|nbr|num|number|code|key|name)"
_PLAINLY_PERSON = re.compile(
    rf"(.*_)?({_PERSON}|pt|patienten|paciente|u?subj|nhs|medical_record)\.?"
    rf"({_NUMBERED}\.?|_?(#|uid|nummer))|(id|num|no)_(patient|pa[cz]iente|subject)|mrn|ssn"
)
_PERSONAL = re.compile(r"(.*_)?((sur|first|last|full|user|nach|vor)?name|address|e_?mail|phone)")
_TEXTS = ("text", "sentence", "comment", "comment_text", "review", "content", "message", "tweet")
_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4}|[A-Za-z]{3,9} \d\d?, \d{4})([T ]\d\d?:.*)?$"
)


def read_features(
    table: Table, headers: Sequence[str], data: DataSettings, notes: list[str]
) -> Tabular:
    forced = {table.header(name) for name in data.categorical}
    numbers = {table.header(name) for name in data.numeric}
    chosen = forced | numbers | {table.header(name) for name in data.features}
    if both := forced & numbers:
        raise UserError(f"The column '{min(both)}' is in both data.categorical and data.numeric.")
    numeric: list[Cells] = []
    categorical: list[Cells] = []
    for header in headers:
        cells, remarks = Cells(table, header, data), list[str]()
        if header not in forced and data.parsing.every_column:
            _require_no_lists(cells)
        is_numeric = header in numbers or (header not in forced and holds_numbers(cells, remarks))
        if header not in chosen and (reason := why_unusable(cells, is_numeric)):
            if data.parsing.every_column and text_columns(table, [header]):
                raise table.question(
                    *cells.first(~cells.missing),
                    f"{header} holds prose. Name it in data.text, or in data.ignore.",
                )
            notes.append(f"Warning: the column '{header}' is left out: {reason}.")
            continue
        (numeric if is_numeric else categorical).append(cells)
        notes += remarks if is_numeric else remarks + _on_categories(cells)
    if not (numeric or categorical or data.text or data.image):
        raise UserError(" ".join([f"{table.path} has no column to learn from.", *notes]))

    style, values = decimal_style(numeric), {}
    for cells in numeric:
        values[header_key(cells.header)] = own = cells.numbers(style, notes)
        if data.parsing.measures and cells.header not in numbers and not cells.is_dated:
            _require_one_unit(cells, own)
    return Tabular(
        values,
        {header_key(cells.header): categories_of(cells) for cells in categorical},
        {header_key(cells.header): cells.readings for cells in numeric if cells.readings},
    )


def categories_of(cells: Cells) -> Column:
    return Column.of(cells.keys()).taken(cells.codes)


def holds_numbers(cells: Cells, notes: list[str]) -> bool:
    column, words, present = f"The column '{cells.header}'", cells.is_word, ~cells.missing
    if cells.is_yes_or_no and present.any():  # an F alone is no false
        letters = {key for key in set(cells.keys()) if len(key) == 1 and key.isalpha()}
        return letters <= {"y", "n"} or letters == {"t", "f"}
    is_mostly = cells.rows(words) < 0.2 * cells.rows(present)
    if cells.rules.words_among_numbers:
        is_mostly |= words.sum() <= 3 and cells.is_number.sum() > FEW_CODES
        is_mostly &= cells.is_number.any()
    if not is_mostly or (words.any() and len(words) <= FEW_CODES):
        has_digits = len(words) > FEW_CODES and matching(cells.values, r"^\pN").mean() > 0.5
        if words.any() and (cells.is_number.any() or has_digits):
            notes.append(
                f"{column} is read as categories, since it holds '{cells.first(words)[1]}'."
            )
        return False
    if cells.rules.leading_zeros and (led := matching(cells.values, r"^0\d+$")).any():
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


def text_columns(table: Table, headers: Sequence[str]) -> list[str]:
    """Those that hold prose in most rows. A seldom-filled comment is a category."""

    def is_prose(header: str) -> bool:
        column, key = table.columns[header], name_key(header)
        cells = column.take(np.linspace(0, len(column) - 1, min(200, len(column)), dtype=int))
        sample = [cell for cell in cells.to_pylist() if cell.casefold() not in MARKERS]
        if len(sample) < (len(cells) / 4 if len(headers) > 1 else 1):
            return False
        spaced = (re.sub(f"([{UNSPACED}]{{3}})", r"\1 ", cell).split() for cell in sample)
        words = np.mean([sum(not word[0].isdigit() for word in text) for text in spaced])
        is_varied = len(set(sample)) > len(sample) / 4
        is_personal = _PERSONAL.fullmatch(key)
        return bool(words >= (2 if key in _TEXTS else 4) and is_varied and not is_personal)

    return list(filter(is_prose, headers))


def people_column(table: Table, headers: Sequence[str], data: DataSettings) -> str | None:
    """Of several, one that its name gives away, and then the one with the largest groups."""
    found = []
    for header in headers:
        if any(re.fullmatch(r"-?\d+[.,]\d*[1-9]", cell) for cell in table.sample(header)[:9]):
            continue
        if names_people(cells := Cells(table, header, data)):
            found.append((not re.search(_PERSON, name_key(header)), len(cells.values), header))
    return min(found)[2] if found else None


def names_people(cells: Cells) -> bool:
    """Whether the column looks like identifiers that several rows share, as visits do."""
    present, key = ~cells.missing, name_key(cells.header)
    distinct, rows = int(present.sum()), cells.rows(present)
    if cells.rules.groups_people and _PLAINLY_PERSON.fullmatch(key):
        return 1 < distinct < rows or cells.rules.row_by_row
    if distinct <= 10 or distinct == rows:
        return False
    if re.fullmatch(f"({_PERSON})({_NUMBERED})?", key):
        return True
    if rows > 20 * distinct:
        return False
    texts = cells.values.filter(present)[:200].to_pylist()
    stems = {re.sub(r"[0-9]+$", "#", text) for text in texts}
    is_serial = len(stems) == 1 and re.fullmatch(r"[^\W\d]\D*#", min(stems))  # P001, P002, ...
    is_hash = all(re.fullmatch(r"[0-9a-f-]{12,}", text) and text.islower() for text in texts)
    return bool(
        re.fullmatch(r"(.*_)?(id|uuid)|[er]id", key) or is_hash or (is_serial and distinct >= 30)
    )


def name_key(header: str) -> str:
    return header_key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", header))


def why_unusable(cells: Cells, is_numeric: bool) -> str | None:
    present, key, rules = ~cells.missing, name_key(cells.header), cells.rules
    distinct, rows = int(present.sum()), cells.rows(present)
    if not distinct:
        return "it is empty"
    if rules.folds_are_no_split and re.fullmatch(r"(k|cv_?)?fold(_id)?", key):
        return "it numbers the folds of a cross-validation"
    if rules.groups_people and _PLAINLY_PERSON.fullmatch(key):
        return "it holds identifiers"
    if rules.people_are_no_features and names_people(cells):
        return "it holds identifiers"
    if not is_numeric:
        if not rules.measures and matching(cells.values, _DATE)[present].all():
            return "it holds dates"
        if distinct <= max(10, 0.5 * rows):
            return None
        if _ROW_NAME.fullmatch(key):
            return "it holds identifiers"
        is_seldom = rows < cells.counts.sum() / 2  # that it is filled says something
        if rules.every_column and (is_seldom or distinct < 0.9 * rows):
            return "it holds identifiers" if _PERSONAL.fullmatch(key) else None
        example = cells.first(present)[1][:40]
        return f"it holds identifiers, or text that seldom repeats, such as '{example}'"
    if distinct <= 10 or cells.is_dated or not matching(cells.values, r"^\d+$")[present].all():
        return None
    is_running = distinct == rows and np.ptp(cells.parsed("point")[present]) < 2 * distinct
    is_named = key.endswith("_id") or (distinct == rows and _ROW_NAME.fullmatch(key))
    return "it holds identifiers" if is_running or is_named else None


def _require_no_lists(cells: Cells) -> None:
    """A frame's cell may hold a whole vector. A few such texts are bands, as in [10, 20]."""
    sample = cells.values.filter(~cells.missing)[:SAMPLE]
    if len(sample) > 2 * FEW_CODES and matching(sample, r"^\[[-+\d.e,\s]+\]$").all():
        raise cells.table.question(
            *cells.first(~cells.missing),
            f"{cells.header} holds a list of numbers in each cell. Give each number a column, or "
            "list it in data.ignore.",
        )


def _require_one_unit(cells: Cells, values: Array) -> None:
    """Where each client keeps to one, start-up names the client that differs."""
    if (start := second_unit(values)) is None:
        return
    table, data, header = cells.table, cells.data, cells.header
    if data.client:
        clients = Cells(table, data.client, data).codes
        if not np.isin(clients[values >= start], clients[values < start]).any():
            return
    row = int((values >= start).argmax())
    raise table.question(
        row,
        f"{values[row]:.6g}' beside '{values[values < start][0]:.6g}",
        f"{header} seems to mix two units. Write it in one, or list it in data.numeric to take "
        "it as it is.",
    )


def _on_categories(cells: Cells) -> list[str]:
    notes: list[str] = []
    column, count = f"The column '{cells.header}'", len(set(cells.names(cells.missing, notes)))
    if gaps := cells.rows(cells.missing):
        notes.append(
            f"{column} has {gaps:,} missing cells ({cells.quoted(cells.missing)}), which form a "
            "category of their own."
        )
    if text_columns(cells.table, [cells.header]):
        notes.append(
            f"{column} counts as filled or not. To learn from its words, set "
            f"data.text={cells.header}."
        )
    elif count > MAX_CATEGORIES or count > max(30, len(cells.codes) / 10):
        notes.append(
            f"Warning: {column[0].lower()}{column[1:]} has {count:,} categories, and the rare ones "
            f"are coded alike. If it says whose row it is, set data.group={cells.header}."
        )
    return notes
