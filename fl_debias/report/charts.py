"""The report's charts, each as a PNG inside a data URL."""

import base64
import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fl_debias.data.dataset import Array

Series = Mapping[str, tuple[Sequence[float], Sequence[float]]]
_STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # a dollar in a user's label is a dollar
}
_MOST_TICKS = 30


@contextmanager
def _chart(into: io.BytesIO, title: str, height: float = 3.3) -> Iterator[Axes]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((4.8, height), layout="constrained")
        axes = figure.subplots()
        axes.set_title(textwrap.fill(title, 55), loc="left", fontweight="bold")
        yield axes
        figure.savefig(into, format="png", dpi=150)


def _url(png: io.BytesIO) -> str:
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def _ticks(names: Sequence[str]) -> tuple[range, list[str]]:
    places = range(0, len(names), -(-len(names) // _MOST_TICKS))
    return places, [names[at] if len(names[at]) <= 24 else f"…{names[at][-23:]}" for at in places]


def _colour(position: int, count: int) -> tuple[float, float, float, float]:
    return matplotlib.colormaps["tab10" if count <= 10 else "tab20"](position % 20)


def _legend(axes: Axes, names: Sequence[str], columns: int) -> None:
    handles: list[Any] = [*axes.lines, *axes.containers, *axes.collections]
    axes.figure.legend(handles, names, loc="outside lower center", ncols=columns, fontsize=8)


def curves(title: str, series: Series, x_label: str, as_percent: bool = True) -> str:
    png = io.BytesIO()
    columns = max(1, min(4, 64 // (6 + max(map(len, series)))))
    names = [textwrap.fill(name, 66) for name in series]
    lines = -(-len(series) // columns) + sum(name.count("\n") for name in names)
    with _chart(png, title, 3.1 + 0.18 * lines) as axes:
        for position, (x, y) in enumerate(series.values()):
            axes.plot(x, y, marker="." if len(x) < 40 else "", color=_colour(position, len(series)))
        axes.set_xlabel(x_label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.25)
        if as_percent:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if len(series) > 1 or not title.lower().endswith("loss"):
            _legend(axes, names, columns)
    return _url(png)


def calibration(title: str, series: Series) -> str:
    png = io.BytesIO()
    with _chart(png, f"{title}: observed share by predicted risk", 4.2) as axes:
        for x, y in series.values():
            axes.plot(x, y, marker=".")
        _legend(axes, list(series), 4)
        most = max(max(*x, *y) for x, y in series.values())
        axes.plot([0, most], [0, most], color="0.6", linestyle=":")
        axes.set(xlabel="predicted", ylabel="observed")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
    return _url(png)


def bars(title: str, names: Sequence[str], series: Mapping[str, Sequence[float]]) -> str:
    """Shares from 0 to 1, side by side for each name."""
    png, thickness = io.BytesIO(), 0.8 / len(series)
    with _chart(png, title, 1.6 + 0.2 * min(len(names), _MOST_TICKS) + 0.7) as axes:
        for position, values in enumerate(series.values()):
            axes.barh(np.arange(len(names)) - 0.4 + (position + 0.5) * thickness, values, thickness)
        axes.set_yticks(*_ticks(names))
        axes.set(xlim=(0, 1), ylim=(len(names) - 0.5, -0.5))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="x", alpha=0.25)
        if len(series) > 1:
            _legend(axes, list(series), 2)
    return _url(png)


def confusion(counts: Array, names: Sequence[str]) -> str:
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    return heat_map("Rows by label and answer", shares, names, names, counts)


def heat_map(
    title: str,
    accuracies: Array,
    labels: Sequence[str],
    values: Sequence[str],
    counts: Array | None = None,
) -> str:
    """Labels down, bias values across. A group with no test data is grey."""
    png = io.BytesIO()
    with _chart(png, title, 4.2) as axes:
        colours = matplotlib.colormaps["RdYlBu" if counts is None else "Blues"].with_extremes(
            bad="0.85"
        )
        axes.imshow(accuracies, cmap=colours, vmin=0, vmax=1, aspect="auto")
        axes.set_xticks(*_ticks(values), rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(*_ticks(labels))
        axes.set_ylabel("label")
        if max(accuracies.shape) <= 16:
            for (row, column), value in np.ndenumerate(accuracies):
                if not np.isnan(value):
                    ink = (
                        "black"
                        if (0.15 < value < 0.85 if counts is None else value < 0.6)
                        else "white"
                    )
                    axes.text(
                        column,
                        row,
                        f"{100 * value if counts is None else counts[row, column]:.0f}",
                        ha="center",
                        va="center",
                        color=ink,
                        size=8,
                    )
    return _url(png)


def scatter(title: str, points: Array, codes: Array, names: Sequence[str]) -> str:
    png = io.BytesIO()
    with _chart(png, title, 4.2) as axes:
        for code in range(len(names)):
            x, y = points[codes == code].T
            axes.scatter(x, y, s=12, linewidths=0, color=_colour(code, len(names)))
        axes.set_axis_off()
        if len(names) <= 20:
            _legend(axes, _ticks(names)[1], 5 if max(map(len, names)) < 11 else 3)
    return _url(png)
