"""summary.json: the figures of a run, derived from its stored counts."""

import statistics

from fl_debias.base import storage
from fl_debias.base.storage import Json
from fl_debias.debiasing.stages import GLOBAL, STAGES, stored_stages
from fl_debias.folders.metrics_log import MetricsLog
from fl_debias.folders.run import RunFolder
from fl_debias.report import cautions
from fl_debias.report.figures import HELD_OUT, Scorer, tables
from fl_debias.report.privacy import is_noisy, on_noise, privacy_entry
from fl_debias.scores.counts import accuracy, group_accuracies


def write_summary(folder: RunFolder, status: str) -> Json:
    summary = _summarise(folder, status, folder.result("choice"))
    storage.write_json(folder.summary_file, summary)
    return summary


def up_to_date(folder: RunFolder, summary: Json) -> Json:
    """A summary from before stages were chosen gets today's figures, and keeps its last stage."""
    return summary if "chosen" in summary else summary | _summarise(folder, summary["status"], None)


def record_last_round(folder: RunFolder, log: MetricsLog) -> None:
    """Each round is scored by the next one's exchange; the last, by the global stage's."""
    counts = tables(folder.result(GLOBAL.name) or {})
    own = {"personalized_accuracy": accuracy(counts.get("personal"))}
    log.record("train", folder.config().rounds, group_accuracies(counts.get("test")) | own)
    log.write()


def _summarise(folder: RunFolder, status: str, choice: Json | None) -> Json:
    config, metrics, scorer = folder.config(), folder.metrics(), Scorer.of(folder)
    results = {name: result for name in STAGES if (result := folder.result(name))}
    scores = {name: scorer.scores(result) for name, result in results.items()}
    seconds = [row["seconds"] for row in metrics if row["phase"] == "train" and "seconds" in row]
    summary: Json = {
        "status": status,
        "error": None,
        "rounds": config.rounds,
        "seconds_per_round": statistics.median(seconds or [0]),
        "bytes_sent": sum(row.get("bytes", 0) for row in metrics),
        "commonest_label_accuracy": accuracy(tables(results[GLOBAL.name]).get("floor")),
        "mdl_bits": (folder.result("analysis") or {}).get("mdl_bits"),
        "stages": {name: score for name, score in scores.items() if name in stored_stages()},
        "baselines": {name: score for name, score in scores.items() if STAGES[name].is_baseline},
        "warnings": cautions.on_absences(folder, choice),
    }
    if choice:
        how = {key: choice[key] for key in ("goal", "rule", "scores", "rows") if key in choice}
        summary |= {"chosen": choice["stage"], "choice": how}
    if privacy := privacy_entry(folder):
        summary["privacy"] = privacy
    summary["warnings"] += on_noise(results[GLOBAL.name])

    if not is_noisy(summary):
        for name, own in list(summary["stages"].items())[1:]:
            own["changes"] = scorer.changes(results, GLOBAL.name, name)
            if "held_out" in own:
                own["held_out"]["changes"] = scorer.changes(results, GLOBAL.name, name, HELD_OUT)
        summary["warnings"] += cautions.on_models(summary, results, scorer)
    return summary
