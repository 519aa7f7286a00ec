"""How inputs are parsed: the rules that a run keeps, and the mapping that a site keeps."""

import re
from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from fl_debias.base.settings import Settings


class Rules(Settings):
    """Stored with a run, since its models must parse their inputs as they did in training.

    Whatever changes how an input is read gets a field, whose default is today's behaviour.
    """

    eastern_encodings: bool = True
    """A CSV file may be in Windows-1251 or Shift-JIS."""
    stray_quotes: bool = True
    """A quote that encloses no cell is kept as text, and swallows no rows."""
    arrow_text: bool = True
    """Parquet's values are spelled as Arrow spells them, not as Python does."""
    plain_typography: bool = True
    """Categories match whatever their spacing, quotes, dashes and letter widths."""
    marks_at_ends: bool = True
    """A currency or per cent sign stands only at a number's ends. Digits may be in lakhs."""
    words_among_numbers: bool = True
    """Among numbers, a word that says there is none, or that recurs, is missing."""
    leading_zeros: bool = True
    """0389 beside 389 makes a column categorical."""
    people_are_no_features: bool = True
    """A column of identifiers that several rows share is left out."""
    bias_bands: bool = True
    """A bias of many numbers is cut into bands."""
    client_spellings: bool = True
    """Clients' names match as categories do, and may not say that they are missing."""
    signs_and_initials: bool = True
    """In a label or a bias, - beside +, and NA beside other initials, are values."""
    unicode_words: bool = True
    """Words keep their vowel signs, and scripts without spaces are cut into pairs."""
    skips_litter: bool = True
    """Hidden folders and systems' thumbnails hold no images."""
    composed_names: bool = True
    """An accented letter in a folder's name has one form."""
    finds_pixel_range: bool = True
    """The range of deep images is found from the files."""

    measures: bool = True
    """Dates, times of day and numbers with a unit, such as 70 kg, are numbers. 25% is 0.25."""
    finds_missing: bool = True
    """Codes for missing, such as -999, .a and n/k, are missing."""
    yes_and_no: bool = True
    """Among features, TRUE, yes and 1 are one category, and so are FALSE, no and 0."""
    every_column: bool = True
    """Only identifiers and empty columns are left out."""
    groups_people: bool = True
    """A column that plainly names a person is the default `data.group`."""
    skips_unlabelled: bool = True
    """Rows of totals and units are left out, and a row without a label has no say in a column."""
    folds_are_no_split: bool = True
    """Only a column named split is taken for one when it holds 0, 1 and 2."""
    full_depth: bool = True
    """Each image keeps its depth, and is scaled by its own tags and bits."""
    groups_repeats: bool = True
    """Rows that hold the same image or input stay in one split."""
    class_names: bool = True
    """A Dataset that names its classes, as an ImageFolder does, has those names as labels."""
    volumes: bool | None = None
    """Whether training found any; a coordinator cannot know. If so, an array of three axes is
    one volume. If not, a folder of DICOM slices is many images."""
    row_by_row: bool = False
    """No row changes how another is read, as `privacy.epsilon` needs: the codes for missing are a
    fixed list, and mixed units are asked about."""


class SiteMapping(Settings):
    """From one site's way of writing its table to the federation's."""

    columns: dict[str, str] = {}
    """The site's header, and the federation's. The other fields go by the federation's."""
    codes: dict[str, dict[str, str | int | float]] = {}
    """For a column, the site's values and what each becomes. An empty one is missing."""
    units: dict[str, float | Annotated[list[float], Field(min_length=2, max_length=2)]] = {}
    """For a column, the factor to multiply it by, or a factor and what is then added."""
    features: list[str] | None = None
    """The only columns that may be features."""
    audits: list[str] | None = None
    """The only columns that may be examined unasked, as suspects."""

    def as_recode(self) -> list[str]:
        """For the site's own copy of a model, which must read new rows as it read the old."""
        scales = {n: by if isinstance(by, list) else [by, 0] for n, by in self.units.items()}
        return [
            *(f"{own}={name}" for own, name in self.columns.items()),
            *(f"{n}:{old}={new}" for n, codes in self.codes.items() for old, new in codes.items()),
            *(f"{name}*{factor}{offset:+}" for name, (factor, offset) in scales.items()),
        ]


_NUMBER = r"\d*\.?\d+(?:e[-+]?\d+)?"
_RECODE = re.compile(
    r"(?:(?P<client>[^@:=*]+)@)?(?P<column>[^:=*]+)"
    r"(?:=(?P<name>.+)|:(?P<old>.*?)(?<![<>])=(?P<new>.*)"
    rf"|\*(?P<factor>-?{_NUMBER})(?P<offset>[-+]{_NUMBER})?)"
)


def read_recode(entries: Iterable[str]) -> dict[str, SiteMapping]:
    """`data.recode` by client. The one without a name is for all rows, and comes first."""
    mappings: dict[str, SiteMapping] = {}
    for entry in entries:
        if not (part := _RECODE.fullmatch(entry)) or (part["client"] and part["name"]):
            raise ValueError(f"'{entry}' is not like sex:M=male, north@chol*38.67 or Alter=age")
        own, column = mappings.setdefault(part["client"] or "", SiteMapping()), part["column"]
        if part["name"]:
            own.columns[column] = part["name"]
        elif part["factor"]:
            own.units[column] = [float(part["factor"]), float(part["offset"] or 0)]
        else:
            own.codes.setdefault(column, {})[part["old"]] = part["new"]
    return dict(sorted(mappings.items()))
