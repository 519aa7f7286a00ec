"""`approve` and `sent`: what a site's operator sees of a run, before it and afterwards."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console

from clients.handlers import HANDLERS
from fl_debias.base.errors import UserError
from fl_debias.base.settings import did_you_mean, flatten
from fl_debias.base.storage import Json
from fl_debias.config.model import OPERATIONAL, Config, is_state
from fl_debias.deployment.status import printable
from fl_debias.folders.approvals import Approvals
from fl_debias.folders.deployment import SiteFolder

_ALWAYS_SHOWN = ("privacy.secure", "privacy.epsilon")
_KEY = re.compile(r'"[0-9a-f]{64,}"')


def approve(console: Console, path: Path, code: str | None) -> None:
    approvals = Approvals(SiteFolder.open(path).node().state_dir)
    if code:
        console.print(printable(f"The run {approvals.approve(code)['run']} is approved."))
        return
    for own, asked in (waiting := approvals.waiting()).items():
        _print(console, [f"The run {asked['run']} waits.", *_settings(asked["settings"])])
        console.print(f"To approve it: fl-debias approve {path} {own}\n")
    if not waiting:
        console.print("No run is waiting.")


def print_sent(console: Console, path: Path, run: str | None) -> None:
    node, runs = SiteFolder.open(path).node(), defaultdict(list)
    for entry in node.logged():
        runs[str(entry.get("run") or "(unnamed)")].append(entry)
    chosen = [run] if run and run in runs else [name for name in runs if name.startswith(run or "")]
    if run and not chosen:
        hint = did_you_mean(run, runs) if runs else ""
        raise UserError(printable(f"This site has taken part in no run '{run}'. {hint}"))
    for name in chosen:
        _print(console, [*_story(name, runs[name]), ""])
    console.print(f"Each message is in {node.log_file}." if runs else "This site has sent nothing.")


def _story(run: str, messages: Sequence[Json]) -> Iterator[str]:
    yield f"The run {run}, from {messages[0]['time']} to {messages[-1]['time']}."
    for settings in _distinct(m["settings"] for m in messages if "settings" in m):
        yield from _settings(json.loads(settings))
    kinds = defaultdict(list)
    for message in messages:
        if "sent" in message:
            kinds[message["asked"]].append(message)
    yield "This site sent:" if kinds else "This site sent nothing of its data."
    for kind, alike in kinds.items():
        yield f"- {_meaning(kind)} ({'once' if len(alike) == 1 else f'{len(alike):,} times'})"
        yield from (f"    {line}" for line in _contents(alike))
    for cause in _distinct(m["refused"] for m in messages if "refused" in m):
        yield f"- A refusal: {cause}"


def _meaning(kind: str) -> str:
    words = (HANDLERS[kind][0].__doc__ or kind) if kind in HANDLERS else kind
    return re.split(r"(?<=\.)\s", " ".join(words.split()))[0]


def _contents(messages: Sequence[Json]) -> Iterator[str]:
    numbers: dict[str, int] = defaultdict(int)
    for message in messages:
        if isinstance(sent := message["sent"], dict):
            among = ", ".join(sorted(message.get("clients", ())))
            how = f"masked: only their sum over {among} can be read"
            how = how if sent["masked"] else "which the coordinator can read"
            numbers[f"with noise, {how}" if message.get("noise") else how] += sent["numbers"]
    yield from (f"{count:,} numbers, {how}." for how, count in numbers.items())
    answers = (m.get("with", m["sent"]) for m in messages)
    facts = (flatten(answer) for own in answers if isinstance(own, list) for answer in own)
    lines = (f"  {k}: {json.dumps(v, ensure_ascii=False)}" for own in facts for k, v in own)
    if readable := dict.fromkeys(_KEY.sub("(a key)", line) for line in lines):
        yield from ("The coordinator can read:", *readable)


def _settings(settings: Json) -> Iterator[str]:
    yield "Its settings, where they are not the defaults:"
    defaults = dict(flatten(Config().model_dump(mode="json")))
    for key, value in flatten(settings):
        is_usual = key in OPERATIONAL or value == defaults.get(key)
        if key in _ALWAYS_SHOWN or not (is_usual or (is_state(key) and not value)):
            yield f"  {key}={json.dumps(value, ensure_ascii=False)}"


def _distinct(values: Iterator[object]) -> list[str]:
    """As JSON, in order."""
    return list(dict.fromkeys(json.dumps(value, ensure_ascii=False) for value in values))


def _print(console: Console, lines: Sequence[str]) -> None:
    console.print("\n".join(map(printable, lines)))
