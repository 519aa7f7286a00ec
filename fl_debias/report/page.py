"""Sections of sentences, a table and charts, as one self-contained HTML page or as Markdown."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from fl_debias.base import storage
from fl_debias.report.tables import Rows

# Kept in this file, since Flower's app bundle admits no .html.
_TEMPLATE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>
  body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
         max-width: 76rem; margin: 0 auto; padding: 1rem 1.25rem 3rem; overflow-wrap: break-word }
  h1 { font-size: 1.7rem; margin-bottom: 0 }
  h2 { font-size: 1.2rem; margin-top: 2rem; border-bottom: 1px solid #d8dee6 }
  p { max-width: 60rem; margin: .6rem 0 }
  .lead { font-size: 1.25rem; font-weight: 600 }
  .subtitle { color: #566172; margin-top: .25rem }
  .warning { background: #fff4dc; border-left: 4px solid #e09b00; padding: .5rem .75rem }
  .scroll { overflow-x: auto }
  table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
  th, td { padding: .3rem .75rem; text-align: right; border-bottom: 1px solid #e6eaef }
  th:first-child, td:first-child, .prose th, .prose td { text-align: left; padding-left: 0 }
  td:first-child { white-space: normal; min-width: 9rem }
  th { white-space: normal; vertical-align: bottom }
  .prose td { white-space: normal; vertical-align: top; min-width: 5.5rem; overflow-wrap: anywhere }
  .prose td:first-child { overflow-wrap: normal; min-width: 6rem }
  .charts { display: grid; gap: 1rem; align-items: start;
            grid-template-columns: repeat(auto-fill, minmax(min(23rem, 100%), 1fr)) }
  img { width: 100% }
  pre { background: #f4f6f8; padding: .75rem; overflow-x: auto; font-size: .85rem }
  @media screen and (max-width: 36rem) {
    table { font-size: .9rem } td:first-child { min-width: 5rem } th, td { padding: .3rem .4rem }
    .prose thead { display: none }
    .prose tr { display: flex; flex-wrap: wrap; border-bottom: 1px solid #e6eaef }
    .prose td { border: 0 } .prose td:first-child { font-weight: 600 }
  }
  @media print {
    h2 + p { break-after: avoid } .prose td { padding-right: .8rem }
    body { font-size: 9.5pt; line-height: 1.35; padding: 0 }
    h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin-top: 1em; break-after: avoid }
    .lead { font-size: 1.2em } .page { break-before: page } .scroll { overflow: visible }
    table { font-size: 7.5pt; white-space: normal } .prose { font-size: 9pt }
    th, td { padding: .15rem .3rem } td:first-child { min-width: 5rem }
    .charts { grid-template-columns: 1fr 1fr } img, tr, .warning { break-inside: avoid }
  }
</style>
<h1>{{ title }}</h1>
{% if subtitle %}<p class="subtitle">{{ subtitle }}</p>{% endif %}
{% for section in sections %}
<h2{% if section.starts_page %} class="page"{% endif %}>{{ section.title }}</h2>
{% if section.lead %}<p class="lead">{{ section.lead }}</p>{% endif %}
{% for sentence in section.text %}<p>{{ sentence }}</p>{% endfor %}
{% for warning in section.warnings %}<p class="warning">{{ warning }}</p>{% endfor %}
<div class="charts">
{% for description, url in section.charts.items() %}
<img alt="{{ description }}" src="{{ url }}">
{% endfor %}
</div>
{% if section.table %}
<div class="scroll"><table{% if section.prose %} class="prose"{% endif %}>
{% if section.table[0] | join %}
<thead><tr>{% for cell in section.table[0] %}<th>{{ cell }}</th>{% endfor %}</tr></thead>
{% endif %}
{% for row in section.table[1:] %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table></div>
{% endif %}
{% if section.code %}
<details><summary>Show</summary><pre>{{ section.code }}</pre></details>
{% endif %}
{% endfor %}
</html>
"""


@dataclass(frozen=True)
class Section:
    title: str
    text: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    charts: dict[str, str] = field(default_factory=dict)  # description -> data URL
    table: Rows = field(default_factory=list)
    prose: bool = False  # the table holds words, not figures
    code: str = ""
    lead: str = ""  # before the text, in larger type
    starts_page: bool = False  # in print


def checksum(data: Path | None, read: Path) -> str:
    """Empty unless the file is still the one from before `read` was written."""
    if not (data and data.is_file() and data.stat().st_mtime <= read.stat().st_mtime):
        return ""
    with data.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_page(path: Path, title: str, subtitle: str, sections: list[Section]) -> None:
    template = jinja2.Environment(autoescape=True).from_string(_TEMPLATE)
    html = template.render(title=title, subtitle=subtitle, sections=sections)
    storage.write_bytes(path, html.encode())


def write_markdown(path: Path, title: str, sections: list[Section]) -> None:
    """Without charts or code."""
    blocks = [f"# {_plain(title)}"]
    for section in sections:
        blocks += [
            f"## {_plain(section.title)}",
            *[f"**{_plain(section.lead)}**"] * bool(section.lead),
        ]
        blocks += [*map(_plain, section.text), *(f"> {_plain(own)}" for own in section.warnings)]
        if rows := [list(map(_plain, row)) for row in section.table]:
            rows.insert(1, ["---"] * len(rows[0]))
            blocks.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    storage.write_bytes(path, "\n\n".join(blocks).encode() + b"\n")


def _plain(text: str) -> str:
    """A user's text stays text. An underscore within a word means nothing to Markdown."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
