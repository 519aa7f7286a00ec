"""report.html for one run."""

from collections.abc import Iterator

import numpy as np

from fl_debias.base import storage
from fl_debias.base.storage import Json
from fl_debias.data.settings import OWN
from fl_debias.debiasing.stages import STAGES
from fl_debias.folders.run import RunFolder
from fl_debias.report import charts
from fl_debias.report.classes import class_sections
from fl_debias.report.fairness import fairness_sections
from fl_debias.report.figures import Scorer
from fl_debias.report.held_out import held_out_sections
from fl_debias.report.page import Section, write_page
from fl_debias.report.privacy import privacy_statement
from fl_debias.report.summary import up_to_date
from fl_debias.report.tables import results_table, scaled, used_stage
from fl_debias.report.verdict import verdict

_CURVES = {
    "accuracy": "global",
    "balanced_accuracy": "global, balanced",
    "personalized_accuracy": "personalised",
}


def write_report(folder: RunFolder, summary: Json) -> None:
    config, summary, scorer = folder.config(), up_to_date(folder, summary), Scorer.of(folder)
    schema, clients = scorer.schema, list(storage.read_json(folder.roster_file)["sizes"])
    stages, used, (headline, *paragraphs) = summary["stages"], used_stage(summary), verdict(summary)
    results = {stage: result for stage in stages if (result := folder.result(stage))}
    explanation = (
        "Test data. Balanced accuracy is the mean over groups, where a group is a label"
        + (" together with a bias value." if schema.biases else ".")
        + " Personalised accuracy is each client's own model on its own test data."
    )
    sections = [
        Section("Verdict", paragraphs, summary["warnings"], lead=headline),
        Section("Results", [explanation], table=results_table(summary)),
        *held_out_sections(stages, used),
        *fairness_sections(stages, results, scorer),
        *class_sections(stages, used, results, schema.labels),
        _learning_curves(folder.metrics(), config.participation < 1),
        *([_clients(results)] if any(results[used]["clients"].values()) else []),
        *_pruning(folder.result("pruning")),
        *_features(folder.result("analysis"), schema.labels, clients),
        *([Section("Notes on the data", notes)] if (notes := folder.notes()) else []),
        Section("Privacy", [privacy_statement(summary)]),
        Section("Settings", code=folder.config_file.read_text("utf-8")),
    ]
    source = (
        config.data.path.name if config.data.name in OWN and config.data.path else config.data.name
    )
    subtitle = (
        f"{config.algorithm.name}{' + DBE' * config.dbe.enabled} on {source}, "
        f"{len(clients)} clients, {config.rounds} rounds of {summary['seconds_per_round']:.1f} s, "
        f"{scaled(summary['bytes_sent'], 'B')} sent, seed {config.seed}"
    )
    write_page(folder.report_file, f"fl-debias: {folder.path.name}", subtitle, sections)


def series(metrics: list[Json], phase: str, key: str) -> tuple[list[float], list[float]]:
    rows = sorted(
        (r["round"], r[key]) for r in metrics if r["phase"] == phase and r.get(key) is not None
    )
    return [x for x, _ in rows], [y for _, y in rows]


def feature_maps(
    title: str, analysis: Json, labels: list[str], clients: list[str]
) -> dict[str, str]:
    points, drawn = np.array(analysis["points"]), {}
    for by, key, names in (("class", "labels", labels), ("client", "clients", clients)):
        drawn[f"{title}, by {by}"] = charts.scatter(
            f"{title}, by {by}", points, np.array(analysis[key]), names
        )
    return drawn


def _learning_curves(metrics: list[Json], is_partial: bool) -> Section:
    accuracies = {
        name: points
        for key, name in _CURVES.items()
        if (points := series(metrics, "train", key))[0]
    }
    drawn = {}
    if accuracies:
        drawn["Test accuracy by round"] = charts.curves("Test accuracy", accuracies, "round")
    if (loss := series(metrics, "train", "loss"))[0]:
        drawn["Training loss by round"] = charts.curves(
            "Training loss", {"loss": loss}, "round", False
        )
    if (search := series(metrics, "search", "loss"))[0]:
        drawn["Mask search loss"] = charts.curves(
            "Mask search loss", {"loss": search}, "round", False
        )
    note = ["Until the last round, accuracy is that of the clients sampled."] if is_partial else []
    return Section("Learning curves", note, charts=drawn)


def _clients(results: dict[str, Json]) -> Section:
    drawn = {}
    for stage, result in results.items():
        shown = {
            name: [
                own[key][0] / own[key][1] if own and own[key][1] else np.nan
                for own in result["clients"].values()
            ]
            for key, name in (("test", "shared model"), ("personal", "own model"))
            if key in result["counts"]
        }
        title = f"{STAGES[stage].title.capitalize()} stage"
        drawn[title] = charts.bars(title, list(result["clients"]), shown)
    return Section("Accuracy per client", charts=drawn)


def _pruning(pruning: Json | None) -> Iterator[Section]:
    if pruning is None:
        return
    names = [
        f"{name.removeprefix('extractor.')} ({kept}/{total})"
        for name, (kept, total) in pruning["kept"].items()
    ]
    shares = [kept / total for kept, total in pruning["kept"].values()]
    chart = charts.bars(
        "Channels kept", [n if n[0].isalpha() else f"layer {n}" for n in names], {"kept": shares}
    )
    whole = [["left whole", "because"], *map(list, pruning["left_whole"].items())]
    yield Section(
        "Channels kept per layer",
        charts={"Channels kept": chart},
        table=whole if whole[1:] else [],
        prose=True,
    )


def _features(analysis: Json | None, labels: list[str], clients: list[str]) -> Iterator[Section]:
    if analysis:
        text = (
            f"Given the global extractor's features, {analysis['mdl_samples']:,} test labels cost "
            f"{analysis['mdl_bits']:,.0f} bits (MDL, online code). Fewer bits mean better features."
        )
        yield Section("Features", [text], charts=feature_maps("t-SNE", analysis, labels, clients))
