"""A run's figures as rows of text, for the terminal and the report alike."""

from fl_debias.storage import Json
from fl_debias.summary import TITLES

Rows = list[list[str]]  # the first is the header

_COLUMNS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced",
    "worst_group_accuracy": "worst group",
    "pattern_accuracy": "by pattern",
    "personalized_accuracy": "personalised",
    "late_client_accuracy": "late clients",
}


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def scaled(value: float | None, unit: str = "") -> str:
    """Three digits and a prefix, as in 1.25M."""
    if value is None:
        return "-"
    for prefix in ("", "k", "M", "G"):
        if value < 999.5 or prefix == "G":
            break
        value /= 1000
    return f"{value:.3g}{prefix}{unit}"


def results_table(summary: Json) -> Rows:
    stages, baselines = summary["stages"], summary.get("baselines", {})
    columns = [key for key in _COLUMNS if key in stages["global"]]
    rows = [["model", *(_COLUMNS[key] for key in columns), "parameters", "MACs"]]
    for name, scores in (stages | baselines).items():
        # Baselines are not personalised, so those columns would not compare like with like.
        blank = () if name in stages else ("personalized_accuracy", "late_client_accuracy")
        figures = [percent(None if key in blank else scores.get(key)) for key in columns]
        rows.append([TITLES[name], *figures, scaled(scores["parameters"]), scaled(scores["macs"])])
    return rows


def verdict(summary: Json) -> list[str]:
    """What each stage did, in a sentence."""
    stages = summary["stages"]
    start = stages["global"]
    if "pruned" not in stages or start["balanced_accuracy"] is None:
        shared = f", and the global model {percent(start['accuracy'])}" * (
            start["accuracy"] is not None
        )
        return [
            f"Clients' own models get {percent(start['personalized_accuracy'])} of their test "
            f"data right{shared}. Always answering a client's commonest label gets "
            f"{percent(summary['commonest_label_accuracy'])}."
        ]
    pruned = stages["pruned"]
    sentences = [
        f"Pruning removed {1 - pruned['parameters'] / start['parameters']:.0%} of the parameters "
        f"and {1 - pruned['macs'] / start['macs']:.0%} of the arithmetic, "
        f"and {_change(start, pruned)}."
    ]
    if "finetuned" in stages:
        sentences.append(f"Fine-tuning then {_change(pruned, stages['finetuned'])}.")
    return sentences


def _change(before: Json, after: Json) -> str:
    old, new = (percent(scores["balanced_accuracy"]) for scores in (before, after))
    if old == new:
        return f"left balanced accuracy at {old}"
    verb = "raised" if after["balanced_accuracy"] > before["balanced_accuracy"] else "lowered"
    return f"{verb} balanced accuracy from {old} to {new}"
