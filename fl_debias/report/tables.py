"""A run's figures as rows of text, for the terminal and the report alike."""

from fl_debias.base.storage import Json
from fl_debias.debiasing.stages import GLOBAL, STAGES

Rows = list[list[str]]  # the first is the header

ACCURACIES = {
    "balanced_accuracy": "balanced accuracy",
    "worst_group_accuracy": "worst-group accuracy",
    "accuracy": "overall accuracy",
}
CLASS_COLUMNS = "AUC", "sensitivity", "specificity", "predicted", "observed", "calibration error"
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


def used_stage(summary: Json) -> str:
    """The chosen one. A run from before stages were chosen keeps its last."""
    return str(summary.get("chosen") or list(summary["stages"])[-1])


def listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def measure_name(change: Json) -> str:
    key = change["measure"]
    return ACCURACIES.get(key) or f"{GAPS[key]} gap by {change['bias']}"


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
        title = STAGES[name].title + " (chosen)" * (
            name == summary.get("chosen") and len(stages) > 1
        )
        rows.append([title, *figures, scaled(scores["parameters"]), scaled(scores["macs"])])
    return rows


def class_cells(scores: Json) -> list[str]:
    """Under CLASS_COLUMNS."""
    negative, positive = scores["rows_by_class"]
    return [
        "-" if scores.get("auc") is None else f"{scores['auc']:.3f}",
        f"{percent(scores['sensitivity'])} of {positive:,}",
        f"{percent(scores['specificity'])} of {negative:,}",
        *(percent(scores.get(k)) for k in ("predicted_rate", "observed_rate", "calibration_error")),
    ]


def client_rows(figures: Json) -> Rows:
    """From one client's own figures: whose model, and then CLASS_COLUMNS. There is no header."""
    rows = []
    for key, model in (("test", "shared"), ("personal", "own")):
        if own := figures["two_classes"].get(key):
            pairs = {"specificity": own["negative"], "sensitivity": own["positive"]}
            rates = {name: hits / n if n else None for name, (hits, n) in pairs.items()}
            sizes = {"rows_by_class": [n for _, n in pairs.values()]}
            rows.append([model, *class_cells(own | rates | sizes)])
    return rows
