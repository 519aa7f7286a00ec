"""report.html and model-card.md for one run."""

from collections.abc import Iterator

import numpy as np

from fl_debias.base import storage
from fl_debias.base.storage import Json
from fl_debias.folders.run import RunFolder
from fl_debias.report import charts
from fl_debias.report.fairness import fairness_sections
from fl_debias.report.figures import Scorer
from fl_debias.report.front import front_page
from fl_debias.report.groups import group_sections
from fl_debias.report.page import Section, write_markdown, write_page
from fl_debias.report.summary import results_of
from fl_debias.report.tables import Summary, results_table, scaled

_CURVES = {
    "accuracy": "global",
    "balanced_accuracy": "global, balanced",
    "personalized_accuracy": "personalised",
}


def write_report(folder: RunFolder, summary: Summary) -> None:
    config, scorer, results = folder.config(), Scorer.of(folder), results_of(folder)
    schema, clients = scorer.schema, list(storage.read_json(folder.roster_file)["sizes"])
    front, title = list(front_page(folder, summary, scorer)), f"fl-debias: {folder.path.name}"
    text = [
        "Every stage, on test data. Personalised is each client's own model on its own test data. "
        "MACs are the multiplications for one input.",
        f"{config.algorithm.name}{' + DBE' * config.dbe.enabled}: {config.rounds} rounds of "
        f"{summary['seconds_per_round']:.1f} s, {scaled(summary['bytes_sent'], 'B')} sent.",
    ]
    stored = {name: results[name] for name in summary["stages"]}
    sections = [
        Section(
            "Results",
            text[: 1 + bool(summary["bytes_sent"])],
            table=results_table(summary),
            starts_page=True,
        ),
        *fairness_sections(summary, results, scorer),
        *group_sections(summary, stored, schema.task),
        *_learning_curves(folder.metrics(), config.participation < 1, bool(schema.task.questions)),
        *_pruning(folder.result("pruning")),
        *_features(folder.result("analysis"), schema.labels, clients),
        *([Section("Notes on the data", notes)] if (notes := folder.notes()) else []),
        Section("Settings", code=folder.config_file.read_text("utf-8")),
    ]
    write_page(folder.report_file, title, "", front + sections)
    write_markdown(folder.path / "model-card.md", f"Model card: {folder.path.name}", front)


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


def _learning_curves(metrics: list[Json], is_partial: bool, has_hits: bool) -> Iterator[Section]:
    accuracies = {
        name: points
        for key, name in _CURVES.items()
        if has_hits and len((points := series(metrics, "train", key))[0]) > 1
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
    note = "Until the last round, accuracy is that of the likeliest answer, before any rule"
    note += ", and of the clients sampled." if is_partial else "."
    if drawn:
        yield Section("Learning curves", [note] * bool(accuracies), charts=drawn)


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
