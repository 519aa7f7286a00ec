"""A run's outcome in plain words: what improved, what got worse, and what it cost."""

from collections.abc import Iterator

from fl_debias.base.storage import Json
from fl_debias.debiasing.stages import GLOBAL, PRUNED, STAGES
from fl_debias.report.tables import GAPS, percent

_ACCURACIES = {
    "balanced_accuracy": "balanced accuracy",
    "worst_group_accuracy": "worst-group accuracy",
    "accuracy": "overall accuracy",
}
_NEGLIGIBLE = 0.0005


def verdict(summary: Json) -> list[str]:
    stages = summary["stages"]
    start, last = stages[GLOBAL.name], list(stages)[-1]
    if last == GLOBAL.name:
        shared = f", and the global model {percent(start['accuracy'])}" * (
            start["accuracy"] is not None
        )
        return [
            f"Clients' own models get {percent(start['personalized_accuracy'])} of their test "
            f"data right{shared}. Always answering a client's commonest label gets "
            f"{percent(summary['commonest_label_accuracy'])}."
        ]

    end = stages[last]
    changes = list(_changes(start, end))
    better = [text for gain, text in changes if gain > _NEGLIGIBLE]
    worse = [text for gain, text in changes if gain < -_NEGLIGIBLE]
    sentences = [
        f"From the global model to the {STAGES[last].title} one:",
        f"Better: {'; '.join(better)}." if better else "Nothing got better.",
        f"Worse: {'; '.join(worse)}." if worse else "Nothing got worse.",
        f"It has {1 - end['parameters'] / start['parameters']:.0%} fewer parameters and needs "
        f"{1 - end['macs'] / start['macs']:.0%} less arithmetic.",
    ]
    if last != PRUNED.name:
        alone = percent(stages[PRUNED.name]["balanced_accuracy"])
        sentences.append(f"Pruning alone, with no weight changed, gave {alone} balanced accuracy.")
    return sentences


def _changes(start: Json, end: Json) -> Iterator[tuple[float, str]]:
    """Each measure's gain, and its change in words."""
    for key, name in _ACCURACIES.items():
        if start[key] is not None and end[key] is not None:
            yield end[key] - start[key], f"{name} from {percent(start[key])} to {percent(end[key])}"
    for bias, own in start.get("gaps", {}).items():
        for key, name in GAPS.items():
            old, new = own[key]["gap"], end["gaps"][bias][key]["gap"]
            yield old - new, f"the {name} gap by {bias} from {percent(old)} to {percent(new)}"
