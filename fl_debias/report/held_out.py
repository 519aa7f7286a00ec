"""The report's sections on clients that took no part in training."""

from collections.abc import Iterator

from fl_debias.base.storage import Json
from fl_debias.report.classes import group_rows
from fl_debias.report.fairness import measure_rows
from fl_debias.report.page import Section
from fl_debias.report.tables import percent


def held_out_sections(all_stages: Json, used: str) -> Iterator[Section]:
    stages = {name: own["held_out"] for name, own in all_stages.items() if "held_out" in own}
    if len(stages) < len(all_stages):
        return
    clients, rows = stages[used]["clients"], measure_rows(stages)
    for name in clients if len(clients) > 1 else ():
        if any(scores := [own["clients"][name] for own in stages.values()]):
            rows.append([f"accuracy at {name}", *map(percent, scores)])
    others = (percent(own["accuracy"]) for own in all_stages.values())
    rows.append(["overall accuracy at the clients that trained", *others])
    text = (
        f"The shared model on {stages[used]['rows']:,} rows that took no part in training or in "
        "the choice of stage, and are in no other total. This shows how it may do at a new site."
    )
    title = f"Held out: {', '.join(clients)}"
    yield Section(title, [text], table=rows)
    if "by_bias" in stages[used]:
        yield Section(f"{title}, by group", table=group_rows(stages, used))
