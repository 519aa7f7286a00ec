"""Decode a text file however it was saved."""

import codecs
from pathlib import Path

from fl_debias.base.errors import UserError


def read_text(path: Path, max_bytes: int) -> str:
    """UTF-8, UTF-16 or Windows-1252, with or without a byte-order mark; lines end in \\n."""
    try:
        if not path.is_file():
            raise UserError(f"There is no file {path}.")
        if path.stat().st_size > max_bytes:
            raise UserError(f"{path} is larger than the limit of {max_bytes >> 20:,} MiB.")
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    for encoding in _likely_encodings(content):
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    raise UserError(f"{path} is not a text file in UTF-8, UTF-16 or Windows-1252.")


def _likely_encodings(content: bytes) -> tuple[str, ...]:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ("utf-16",)
    start = content[:400]
    if start.count(0) > len(start) / 4:
        return ("utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be",)
    return "utf-8-sig", "cp1252"
