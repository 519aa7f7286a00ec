"""summary.json: the figures of a run, derived from its stored counts."""

import statistics

import torch
from torch import Tensor

from bise_pruning.weights import GroupWeights, against_labels
from fl_debias.base import storage
from fl_debias.base.storage import Json
from fl_debias.debiasing.stages import GLOBAL, STAGES, stored_stages
from fl_debias.folders.metrics_log import MetricsLog
from fl_debias.folders.run import RunFolder
from fl_debias.scores.counts import accuracy, group_accuracies, pattern_accuracy, weighted_accuracy
from fl_debias.scores.fairness import accuracy_intervals, gaps

_TRUSTED_SAMPLES = 30
_CURVES = ("accuracy", "balanced_accuracy", "worst_group_accuracy", "personalized_accuracy")


def write_summary(folder: RunFolder, status: str) -> Json:
    config, metrics = folder.config(), folder.metrics()
    training_counts = torch.tensor(storage.read_json(folder.roster_file)["counts"])
    weights = (
        GroupWeights.of_any(training_counts) if config.debiases and not config.infers_bias else None
    )
    results = {name: result for name in STAGES if (result := folder.result(name))}
    scores = {name: _scores(result, training_counts, weights) for name, result in results.items()}
    seconds = [row["seconds"] for row in metrics if row["phase"] == "train" and "seconds" in row]
    summary = {
        "status": status,
        "error": None,
        "rounds": config.rounds,
        "seconds_per_round": statistics.median(seconds),
        "bytes_sent": sum(row.get("bytes", 0) for row in metrics),
        "commonest_label_accuracy": accuracy(torch.tensor(results[GLOBAL.name]["counts"]["floor"])),
        "mdl_bits": (folder.result("analysis") or {}).get("mdl_bits"),
        "stages": {name: score for name, score in scores.items() if name in stored_stages()},
        "baselines": {name: score for name, score in scores.items() if STAGES[name].is_baseline},
        "warnings": _absences(folder) + _warnings(scores),
    }
    if config.privacy.secure:
        summary["privacy"] = {"secure": True}
    storage.write_json(folder.summary_file, summary)
    return summary


def record_last_round(folder: RunFolder, log: MetricsLog) -> None:
    """Each round is scored by the next one's exchange; the last, by the global stage's."""
    result = folder.result(GLOBAL.name)
    assert result is not None
    scores = _scores(result, None, None)
    log.record("train", folder.config().rounds, {key: scores[key] for key in _CURVES})
    log.write()


def _scores(result: Json, training_counts: Tensor | None, weights: GroupWeights | None) -> Json:
    counts = {name: torch.tensor(table) for name, table in result["counts"].items()}
    personal = {k: torch.tensor(own["personal"]) for k, own in result["clients"].items() if own}
    held_out = result.get("held_out", [])
    own_scores = {name: accuracy(hits) for name, hits in personal.items()}
    each = [s for name, s in own_scores.items() if s is not None and name not in held_out]
    scores: Json = group_accuracies(counts.get("test")) | {
        "personalized_accuracy": accuracy(counts["personal"]),
        "parameters": result["parameters"],
        "macs": result["macs"],
        "client_spread": statistics.pstdev(each) if each else None,
        "validation_accuracy": accuracy(counts.get("validation")),
    }
    if weights:
        scores["weighted_validation_accuracy"] = weighted_accuracy(
            counts.get("validation"), weights
        )
    if weights and "validation" in counts:
        sizes = counts["validation"][1]
        scores["conflicting_validation_samples"] = min(
            int(against_labels(sizes, bias)[cells].sum())
            for bias, cells in enumerate(weights.conflicts)
        )
    if training_counts is not None and training_counts.dim() > 2 and "test" in counts:
        scores["pattern_accuracy"] = pattern_accuracy(counts["test"], training_counts)
    if scores["accuracy"] is not None:
        scores["intervals"] = accuracy_intervals(counts["test"])
        scores["gaps"] = {
            name: gaps(counts["test"], counts["predicted"], bias)
            for bias, name in enumerate(result["biases"])
        }
    if "test" in result.get("held_out_counts", {}):
        test = torch.tensor(result["held_out_counts"]["test"])
        scores["held_out"] = group_accuracies(test) | {
            "rows": int(test[1].sum()),
            "intervals": accuracy_intervals(test),
            "clients": {name: own_scores.get(name) for name in held_out},
        }
        scores["held_out_accuracy"] = scores["held_out"]["accuracy"]
    if late := [personal[name] for name in result["late"] if name in personal]:
        scores["late_client_accuracy"] = accuracy(torch.stack(late).sum(0))
    return scores


def _absences(folder: RunFolder) -> list[str]:
    left_out = [
        f"Client '{client}' was left out of {absence['count']} of the exchanges, last "
        f"because {absence['cause']}"
        for client, absence in folder.absences().items()
    ]
    lacking = [
        f"The {STAGES[stage].title} model has not reached {', '.join(clients)}, and its "
        "figures lack their test data. `fl-debias resume` delivers it."
        for stage, clients in folder.undelivered().items()
    ]
    return left_out + lacking


def _warnings(scores: dict[str, Json]) -> list[str]:
    """Where pruning did harm, or something simpler did better."""
    warnings = []
    key, measure = "weighted_validation_accuracy", "group-weighted accuracy"
    if key not in scores[GLOBAL.name]:
        key, measure = "validation_accuracy", "accuracy"
    before, few = (
        scores[GLOBAL.name][key],
        scores[GLOBAL.name].get("conflicting_validation_samples"),
    )
    caveat = ""
    if few is not None and few < _TRUSTED_SAMPLES:
        caveat = f" Only {few} validation samples go against the bias, so this is a rough measure."
    for stage in stored_stages()[1:]:
        if stage in scores and before is not None and scores[stage][key] < before:
            warnings.append(
                f"The {STAGES[stage].title} model is worse than the global one on validation data: "
                f"its {measure} is {scores[stage][key]:.1%}, against {before:.1%}.{caveat}"
            )
    for name in scores:
        if not STAGES[name].is_baseline or scores[name]["balanced_accuracy"] is None:
            continue
        own = scores[name]["balanced_accuracy"]
        beaten = [
            f"the {STAGES[stage].title} model ({scores[stage]['balanced_accuracy']:.1%})"
            for stage in stored_stages()[1:]
            if stage in scores and scores[stage]["balanced_accuracy"] < own
        ]
        if beaten:
            warnings.append(
                f"A baseline wins: {STAGES[name].title} reaches {own:.1%} balanced accuracy, "
                f"more than {' and '.join(beaten)}."
            )
    return warnings
