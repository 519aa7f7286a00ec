"""summary.json: the figures of a run, derived from its stored sums."""

import statistics
from typing import cast

from fl_debias.base import storage
from fl_debias.base.storage import Json
from fl_debias.debiasing.stages import GLOBAL, MOVED, STAGES
from fl_debias.folders.metrics_log import MetricsLog
from fl_debias.folders.run import RunFolder
from fl_debias.report import cautions
from fl_debias.report.figures import Scorer
from fl_debias.report.privacy import is_noisy, on_noise, privacy_entry
from fl_debias.report.tables import Summary, columns_of, used_stage
from fl_debias.report.worth import is_usable, without_model
from fl_debias.scores.counts import accuracy, group_accuracies
from fl_debias.scores.results import StageResult


def write_summary(folder: RunFolder, status: str) -> Summary:
    summary = summarise(folder, status)
    storage.write_json(folder.summary_file, cast(Json, summary))
    return summary


def record_last_round(folder: RunFolder, log: MetricsLog) -> None:
    """Each round is scored by the next one's exchange; the last, by the global stage's."""
    counts = StageResult.of(folder.result(GLOBAL.name) or {}).trained.counts
    own = {"personalized_accuracy": accuracy(counts.get("personal"))}
    log.record("train", folder.config().rounds, group_accuracies(counts.get("test")) | own)
    log.write()


def results_of(folder: RunFolder) -> dict[str, StageResult]:
    return {name: StageResult.of(stored) for name in STAGES if (stored := folder.result(name))}


def summarise(folder: RunFolder, status: str) -> Summary:
    config, metrics, scorer = folder.config(), folder.metrics(), Scorer.of(folder)
    results, choice, found = results_of(folder), folder.result("choice"), folder.result("suspects")
    scores, first = {name: scorer.scores(own) for name, own in results.items()}, next(iter(results))
    seconds = [row["seconds"] for row in metrics if row["phase"] == "train" and "seconds" in row]
    floor = results[first].trained.counts.get("floor")
    # Clients that were only dealt their rows are no sites.
    has_sites = config.data.is_own and bool(config.is_deployed or config.data.client)
    has_sites &= config.data.client not in scorer.schema.biases  # there it has its own name
    summary: Summary = {
        "status": status,
        "error": None,
        "task": scorer.schema.target["kind"],
        "rounds": config.rounds,
        "seconds_per_round": statistics.median(seconds or [0]),
        "bytes_sent": sum(row.get("bytes", 0) for row in metrics),
        "commonest_label_accuracy": accuracy(floor) if scorer.schema.task.questions else None,
        "mdl_bits": (folder.result("analysis") or {}).get("mdl_bits"),
        "stages": {name: own for name, own in scores.items() if not STAGES[name].is_baseline},
        "baselines": {name: own for name, own in scores.items() if STAGES[name].is_baseline},
        "usable": False,
        "without_model": without_model(results[first], scorer, has_sites),
        "unused_biases": {},
        "suspects": (found or {}).get("suspects", []),
        "warnings": cautions.on_absences(folder, choice),
    }
    if scorer.schema.task.reads == "names" and scorer.schema.task.is_yes_or_no:
        summary["positive"] = scorer.schema.labels[1]
    if choice or config.data.all_test:
        summary["chosen"] = choice["stage"] if choice else first
    if choice:
        summary["choice"] = {k: v for k, v in choice.items() if k not in ("stage", "untold")}
    if found and found["taken"]:
        summary["taken_as_bias"] = found["taken"]
    if privacy := privacy_entry(folder):
        summary["privacy"] = privacy
    if columns := columns_of(scorer.schema.encoding):
        ranking = results[first].trained.ranking
        informed = ranking.get("informed", {}) if ranking else {}
        summary["unused_biases"] = {
            k: informed.get(k) for k in scorer.schema.biases if k not in columns
        }
    summary["usable"] = is_usable(results[used_stage(summary)], scorer)
    summary["warnings"] += on_noise(results[first].trained)
    if is_noisy(summary):
        return summary

    fair = MOVED.name if MOVED.name in results else first
    for name, own in list(summary["stages"].items())[1:]:
        own["changes"] = scorer.changes(fair, results[fair].trained, results[name].trained)
        if "held_out" in own:
            own["held_out"]["changes"] = scorer.changes(
                fair, results[fair].apart, results[name].apart
            )
    summary["warnings"] += cautions.on_models(summary, results, scorer)
    return summary
