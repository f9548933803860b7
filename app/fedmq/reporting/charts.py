"""Figures for PNG and SVG files, drawn without pyplot so that they need no display."""

import logging
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter, PercentFormatter

from fedmq.reporting.scores import Summary, round_score
from fedmq_shared.storage.durable import replacing

log = logging.getLogger("fedmq")

Rounds = Sequence[Mapping[str, Any]]

_WEIGHTS = {"alpha": "α", "beta": "β", "gamma": "γ"}
_NAME_WIDTH = 36  # characters in a line of a legend or a title


class Curve(NamedTuple):
    """One line of the accuracy figure: a run, or the mean of several seeds."""

    name: str
    runs: Sequence[Rounds]
    metric: str
    is_share: bool  # whether the metric is shown as a percentage
    clock: str  # "real" or "simulated"
    baseline: float | None = None
    baseline_name: str | None = None


def curve_of(name: str, runs: Sequence[Summary], clock: str) -> Curve:
    """The curve of the score that these runs have after each round, by its own name."""
    rounds = [
        [{**row, "accuracy": round_score(run, row).value} for row in run["rounds"]] for run in runs
    ]
    last = round_score(runs[0], runs[0]["rounds"][-1])
    metric, is_share = f"{last.data} {last.name}", last.kind == "share"
    return Curve(name, rounds, metric, is_share, clock, last.baseline, last.baseline_name)


def accuracy_figure(curves: Sequence[Curve]) -> Figure:
    """Each score against rounds, bytes and time. No axis mixes metrics or clocks."""
    metrics = list(dict.fromkeys(curve.metric for curve in curves))
    clocks = sorted({f"{curve.clock} seconds" for curve in curves})
    x_labels = ["round", "bytes so far", *clocks]
    figure, grid = _figure(len(metrics), len(x_labels), sharey="row")
    colours = _colours(len(curves))
    for curve, colour in zip(curves, colours, strict=True):
        row = dict(zip(x_labels, grid[metrics.index(curve.metric)], strict=True))
        _draw_curve(row, curve, colour)
    for row, metric in zip(grid, metrics, strict=True):
        row[0].set_ylabel(_label(metric))
        _mark_rounds(row[0])
        row[1].xaxis.set_major_formatter(EngFormatter("B"))
        if row[1].get_xscale() == "linear":
            row[1].locator_params("x", nbins=5)  # its labels are wide
        row[1].xaxis.set_minor_formatter(NullFormatter())
        for axes, label in zip(row, x_labels, strict=True):
            axes.set_xlabel(label)
    baselines = {curve.baseline_name: 0 for curve in curves if curve.baseline is not None}
    handles = [Line2D([], [], color=colour) for colour in colours]
    handles += [Line2D([], [], color="grey", ls=":") for _ in baselines]
    names = [_label(str(name)) for name in (*(curve.name for curve in curves), *baselines)]
    columns = len(x_labels) if max(map(len, names)) > 12 else 2 * len(x_labels)
    figure.legend(handles, names, loc="outside upper center", ncols=columns, frameon=False)
    _make_room(figure, names, columns)
    return figure


def load_figure(runs: Mapping[str, Rounds]) -> Figure:
    """A column for each run: its load against the budget, above its reward weights."""
    figure, grid = _figure(2, len(runs))
    for (above, below), (name, rounds) in zip(grid.T, runs.items(), strict=True):
        _draw_load(above, rounds)
        _draw_weights(below, rounds)
        below.sharex(above)
        if len(runs) > 1:
            above.set_title(_label(name), pad=24, fontsize="medium")
        for axes in (above, below):
            _mark_rounds(axes)
            axes.legend(loc="lower left", bbox_to_anchor=(0, 0.97), ncols=4, frameon=False)
    _make_room(figure, list(map(_label, runs)), len(runs))
    return figure


def save(figure: Figure, file: Path) -> None:
    """Write a figure in the format that the file's suffix names."""
    texts = figure.findobj(Text)
    families, missing = _fonts_for("".join(text.get_text() for text in texts))
    spelled = {} if file.suffix == ".svg" else {ord(c): f"[{ord(c):X}]" for c in missing}
    if spelled:
        log.warning("No font here has %s, so %s shows their codes.", "".join(missing[:10]), file)
    originals = {text: text.get_text() for text in texts}
    for text in texts:
        text.set(fontfamily=families, text=text.get_text().translate(spelled))
    with (
        replacing(file, durable=False) as stream,
        rc_context({"svg.fonttype": "none"}),  # as text, which the reader's own fonts draw
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(stream, format=file.suffix[1:])
    for text, original in originals.items():
        text.set_text(original)


def _fonts_for(text: str) -> tuple[list[str], list[str]]:
    """The installed families that this text needs, and the characters that none of them has."""
    families, missing = [], set(text) - {"\n"}
    fonts = [font for font in font_manager.fontManager.ttflist if "Last Resort" not in font.name]
    for font in sorted(fonts, key=lambda font: (font.name != "DejaVu Sans", font.name)):
        if missing and font.style == "normal" and font.weight == 400:
            with suppress(OSError, RuntimeError):  # it was removed, or is a bitmap
                face = font_manager.get_font(font.fname)
                if found := {each for each in missing if face.get_char_index(ord(each))}:
                    families.append(font.name)
                    missing -= found
    return [*families, "sans-serif"], sorted(missing)


def _figure(rows: int, columns: int, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(1 + 4.5 * columns, 0.6 + 2.8 * rows), dpi=200, layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, **options)
    for axes in grid.flat:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def _mark_rounds(axes: Axes) -> None:
    axes.set_xlabel("round")
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))


def _label(text: str) -> str:
    """Wrap a user's text, and escape `$`, which Matplotlib would read as the start of a formula."""
    width = _NAME_WIDTH if max(text, default="") < "\u2e80" else _NAME_WIDTH // 4  # as codes too
    return textwrap.fill(text, width).replace("$", r"\$")


def _make_room(figure: Figure, labels: Sequence[str], columns: int) -> None:
    """Grow the figure by the lines that these labels take, so that its plots keep their size."""
    lines = -(-len(labels) // columns) * max(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.2 * (lines - 1))


def _colours(count: int) -> list[Any]:
    if count <= 10:
        return [f"C{number}" for number in range(count)]
    return list(colormaps["turbo"](np.linspace(0, 1, count)))


def _draw_curve(row: Mapping[str, Axes], curve: Curve, colour: Any) -> None:
    """Draw the mean and the range of the curve's runs, over the rounds that all of them have."""
    length = min(map(len, curve.runs))

    def series(key: str) -> Any:
        return np.array([[each[key] for each in run[:length]] for run in curve.runs], float)

    scores, moved = series("accuracy"), series("bytes").cumsum(axis=1)
    for label, values in (
        ("round", series("round")),
        ("bytes so far", moved),
        (f"{curve.clock} seconds", series("seconds")),
    ):
        axes, x = row[label], values.mean(axis=0)
        axes.plot(x, scores.mean(axis=0), color=colour, marker="o" if length == 1 else "")
        axes.fill_between(x, scores.min(axis=0), scores.max(axis=0), color=colour, alpha=0.2, lw=0)
        if curve.baseline is not None:
            axes.axhline(curve.baseline, color="grey", ls=":")
        if curve.is_share:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    low, high = row["bytes so far"].dataLim.intervalx
    if np.isfinite(scores).any() and 0 < low < high / 100:
        row["bytes so far"].set_xscale("log")


def _draw_load(axes: Axes, rounds: Rounds) -> None:
    edges = np.arange(len(rounds) + 1) + 0.5
    axes.stairs([row["bytes"] for row in rounds], edges, fill=True, color="#9db7d5", label="load")
    if any(budgets := [row["budget"] for row in rounds]):
        limits = np.array(budgets, float)
        axes.stairs(limits, edges, baseline=None, color="k", ls="--", label="budget")
    axes.yaxis.set_major_formatter(EngFormatter("B"))
    axes.set_ylabel("bytes per round")


def _draw_weights(axes: Axes, rounds: Rounds) -> None:
    for key, label in _WEIGHTS.items():
        axes.plot([row["round"] for row in rounds], [row[key] for row in rounds], label=label)
    axes.set_ylabel("reward weight")
    axes.set_ylim(bottom=0)
