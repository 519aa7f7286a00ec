"""report.html for one run."""

from collections.abc import Iterator

import numpy as np

from fl_debias.base import storage
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Schema
from fl_debias.data.settings import OWN
from fl_debias.debiasing.stages import STAGES
from fl_debias.folders.run import RunFolder
from fl_debias.report import charts
from fl_debias.report.fairness import fairness_sections
from fl_debias.report.page import Section, write_page
from fl_debias.report.tables import results_table, scaled
from fl_debias.report.verdict import verdict

_PRIVACY = {
    True: "Secure sums: the server saw each client's sizes and the names in its data, and "
    "otherwise only sums over three or more clients. Each client keeps its own figures.",
    False: "A plain run: the server could read each client's updates and counts.",
}
_CURVES = {
    "accuracy": "global",
    "balanced_accuracy": "global, balanced",
    "personalized_accuracy": "personalised",
}


def write_report(folder: RunFolder, summary: Json) -> None:
    config, roster = folder.config(), storage.read_json(folder.roster_file)
    schema, clients = Schema(**roster["schema"]), list(roster["sizes"])
    results = {stage: result for stage in summary["stages"] if (result := folder.result(stage))}
    explanation = (
        "Test data. Balanced accuracy is the mean over groups, where a group is a label"
        + (" together with a bias value." if schema.biases else ".")
        + " Personalised accuracy is each client's own model on its own test data."
    )
    sections = [
        Section("Verdict", verdict(summary), summary["warnings"]),
        Section("Results", [explanation], table=results_table(summary)),
        *fairness_sections(summary["stages"], results, schema),
        _learning_curves(folder.metrics(), config.participation < 1),
        *([] if config.privacy.secure else [_clients(results)]),
        *_pruning(folder.result("pruning")),
        *_features(folder.result("analysis"), schema.labels, clients),
        *([Section("Notes on the data", notes)] if (notes := folder.notes()) else []),
        Section("Privacy", [_PRIVACY[config.privacy.secure], "There is no differential privacy."]),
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
    drawn = {
        "Test accuracy by round": charts.curves("Test accuracy", accuracies, "round"),
        "Training loss by round": charts.curves(
            "Training loss", {"loss": series(metrics, "train", "loss")}, "round", False
        ),
    }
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
