"""Decode a text file however it was saved."""

from pathlib import Path

from charset_normalizer import from_bytes

from fl_debias.base.errors import UserError

# Among all encodings, Western text with few accents is mostly taken for another.
WESTERN = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]


def read_text(path: Path, max_bytes: int) -> str:
    return decode(path, max_bytes, WESTERN)[0]


def decode(path: Path, max_bytes: int, among: list[str]) -> tuple[str, str]:
    """The text, with lines that end in \\n, and its encoding: UTF-8 if that is possible."""
    try:
        if not path.is_file():
            raise UserError(f"There is no file {path}.")
        if path.stat().st_size > max_bytes:
            raise UserError(f"{path} is larger than the limit of {max_bytes >> 20:,} MiB.")
        content = path.read_bytes()
        fits = from_bytes(content, 50, threshold=99, cp_isolation=among, preemptive_behaviour=False)
        names = [fit.encoding for fit in fits if "\0" not in str(fit)] or among
        text = content.decode(encoding := "utf_8" if "utf_8" in names else names[0])
    except (OSError, UnicodeError, LookupError) as error:
        raise UserError(f"Cannot read {path} as text: {error}.") from error
    if "\0" in text:
        raise UserError(f"{path} is not a text file.")
    return text.replace("\r\n", "\n").replace("\r", "\n").strip("\ufeff\x1a"), encoding
