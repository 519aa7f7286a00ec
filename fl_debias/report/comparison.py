"""Several runs side by side: one table (terminal, CSV and HTML) and overlaid curves."""

import csv
import io
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fl_debias.base import storage
from fl_debias.base.console import spreadsheet_text
from fl_debias.debiasing.stages import GLOBAL, STAGES
from fl_debias.folders.run import RunFolder
from fl_debias.report import charts
from fl_debias.report.labels import labels
from fl_debias.report.page import Section, write_page
from fl_debias.report.run import feature_maps, series
from fl_debias.report.tables import Rows, percent, scaled

_MOST_FEATURE_MAPS = 20


@dataclass(frozen=True)
class _Column:
    name: str  # in the CSV
    title: str
    path: tuple[str, ...]  # in summary.json, where "used" stands for the chosen stage
    show: Callable[[float], str] = percent
    always: bool = False

    def values(self, runs: Sequence[RunFolder]) -> list[float]:
        summaries = (run.summary() for run in runs)
        found = [own | {"used": own["stages"][own["chosen"]]} for own in summaries]
        for key in self.path:
            found = [value[key] for value in found if value.get(key) is not None]
        return [float(value) for value in found]  # type: ignore[arg-type]


_GLOBAL = ("stages", GLOBAL.name)
_COLUMNS = (
    _Column(
        "personalized_accuracy", "personalised", (*_GLOBAL, "personalized_accuracy"), always=True
    ),
    _Column("global_accuracy", "global", (*_GLOBAL, "accuracy"), always=True),
    _Column("client_spread", "client spread", (*_GLOBAL, "client_spread"), always=True),
    _Column(
        "commonest_label_accuracy", "commonest label", ("commonest_label_accuracy",), always=True
    ),
    _Column("bytes_sent", "sent", ("bytes_sent",), lambda value: scaled(value, "B"), always=True),
    _Column("mdl_bits", "MDL bits", ("mdl_bits",), "{:.0f}".format),
    _Column("global_balanced_accuracy", "balanced: global", (*_GLOBAL, "balanced_accuracy")),
    *(
        _Column(f"{name}_balanced_accuracy", stage.title, (place, name, "balanced_accuracy"))
        for name, stage in STAGES.items()
        if stage is not GLOBAL
        for place in ["baselines" if stage.is_baseline else "stages"]
    ),
    _Column("chosen_accuracy", "chosen: accuracy", ("used", "accuracy")),
    _Column("chosen_balanced_accuracy", "balanced", ("used", "balanced_accuracy")),
    _Column("chosen_worst_group_accuracy", "worst group", ("used", "worst_group_accuracy")),
    _Column("chosen_auc", "AUC", ("used", "auc"), "{:.3f}".format),
    _Column("chosen_mae", "MAE", ("used", "mae"), "{:.4g}".format),
    _Column("chosen_r2", "R²", ("used", "r2"), "{:.3f}".format),
)


class Comparison:
    """Completed runs that differ only in their seed make one row."""

    def __init__(self, runs: Sequence[RunFolder]) -> None:
        self.rows: dict[str, list[RunFolder]] = defaultdict(list)
        for run, label in zip(runs, labels([run.config() for run in runs]), strict=True):
            self.rows[label].append(run)
        self.debiased = any(len(run.summary()["stages"]) > 1 for run in runs)
        self.columns = [
            column
            for column in _COLUMNS
            if column.always
            or (column.values(runs) and (self.debiased or "accuracy" not in column.name))
        ]

    def table(self) -> Rows:
        rows = [["run", "seeds", *(column.title for column in self.columns)]]
        rows[0] += ["chosen"] * self.debiased
        for label, runs in self.rows.items():
            rows.append([label, str(len(runs)), *(_cell(column, runs) for column in self.columns)])
            rows[-1] += [_chosen(runs)] * self.debiased
        return rows

    def write(self, out: Path, failures: Mapping[str, str]) -> None:
        storage.write_bytes(out / "comparison.csv", self._csv().encode())
        note = (
            "Last round, on test data: the mean over seeds, and their standard deviation. "
            "Client spread is the standard deviation of personalised accuracy across clients."
            + " Each run chose its stage on validation data."
            * self.debiased
        )
        sections = [
            Section(
                "Results",
                [note],
                [f"{k} failed: {v}" for k, v in failures.items()],
                table=self.table(),
            ),
            Section("Learning curves", ["Means over seeds."], charts=self._curves()),
        ]
        if maps := self._feature_maps():
            sections.append(
                Section("Features", ["t-SNE of test features, for the first seed."], charts=maps)
            )
        count = sum(map(len, self.rows.values()))
        write_page(out / "comparison.html", "fl-debias: comparison", f"{count} runs", sections)

    def _csv(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text)
        names = [f"{column.name}{suffix}" for column in self.columns for suffix in ("", "_std")]
        writer.writerow(["run", "seeds", *names, *["chosen"] * self.debiased])
        for label, runs in self.rows.items():
            figures = [
                figure
                for column in self.columns
                for figure in _mean_and_spread(column.values(runs))
            ]
            writer.writerow(
                [spreadsheet_text(label), len(runs), *figures, *[_chosen(runs)] * self.debiased]
            )
        return text.getvalue()

    def _curves(self) -> dict[str, str]:
        drawn = {}
        for key, title in (
            ("personalized_accuracy", "Personalised accuracy"),
            ("accuracy", "Global accuracy"),
            ("loss", "Training loss"),
        ):
            lines = {}
            for label, runs in self.rows.items():
                by_round = defaultdict(list)
                for run in runs:
                    for round_, value in zip(*series(run.metrics(), "train", key), strict=True):
                        by_round[round_].append(value)
                # An empty line is kept, so that a run has the same colour in every chart.
                lines[label] = list(by_round), [statistics.mean(v) for v in by_round.values()]
            drawn[title] = charts.curves(title, lines, "round", as_percent=key != "loss")
        return drawn

    def _feature_maps(self) -> dict[str, str]:
        drawn: dict[str, str] = {}
        for label, (run, *_) in list(self.rows.items())[:_MOST_FEATURE_MAPS]:
            if analysis := run.result("analysis"):
                roster = storage.read_json(run.roster_file)
                drawn |= feature_maps(
                    label, analysis, roster["schema"]["labels"], list(roster["sizes"])
                )
        return drawn


def _chosen(runs: Sequence[RunFolder]) -> str:
    """As in: finetuned (2), global (1)."""
    counts = Counter(run.summary()["chosen"] for run in runs).most_common()
    return ", ".join(name + f" ({seeds})" * (len(counts) > 1) for name, seeds in counts)


def _mean_and_spread(values: list[float]) -> tuple[float | None, float | None]:
    mean = statistics.mean(values) if values else None
    return mean, statistics.stdev(values) if len(values) > 1 else None


def _cell(column: _Column, runs: Sequence[RunFolder]) -> str:
    mean, spread = _mean_and_spread(column.values(runs))
    return " ± ".join(column.show(figure) for figure in (mean, spread) if figure is not None) or "-"
