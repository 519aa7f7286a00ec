"""A run's figures as rows of text, for the terminal and the report alike."""

from fl_debias.base.storage import Json
from fl_debias.debiasing.stages import GLOBAL, STAGES

Rows = list[list[str]]  # the first is the header

GAPS = {"demographic_parity": "demographic parity", "equalized_odds": "equalised odds"}
_COLUMNS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced",
    "worst_group_accuracy": "worst group",
    "pattern_accuracy": "by pattern",
    "personalized_accuracy": "personalised",
    "late_client_accuracy": "late clients",
    "held_out_accuracy": "held out",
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
    columns = [key for key in _COLUMNS if key in stages[GLOBAL.name]]
    rows = [["model", *(_COLUMNS[key] for key in columns), "parameters", "MACs"]]
    for name, scores in (stages | baselines).items():
        # Baselines are not personalised, so those columns would not compare like with like.
        blank = () if name in stages else ("personalized_accuracy", "late_client_accuracy")
        figures = [percent(None if key in blank else scores.get(key)) for key in columns]
        rows.append(
            [STAGES[name].title, *figures, scaled(scores["parameters"]), scaled(scores["macs"])]
        )
    return rows
