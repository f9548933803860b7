"""What all figures share. They are drawn without pyplot, so they need no display."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

Rounds = Sequence[Mapping[str, Any]]

WEIGHTS = {"alpha": "α", "beta": "β", "gamma": "γ", "base_bonus": "bonus"}


def figure(rows: int, columns: int) -> tuple[Figure, Any]:
    """A figure and its grid of axes."""
    sheet = Figure(figsize=(1 + 4.5 * columns, 0.5 + 2.6 * rows), dpi=130, layout="constrained")
    grid = sheet.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return sheet, grid


def plain(text: str) -> str:
    """Matplotlib would read a user's `$` as mathematics."""
    return text.replace("$", r"\$")


def draw_load(axes: Axes, rounds: Rounds) -> None:
    numbers = [row["round"] for row in rounds]
    axes.bar(numbers, [row["bytes"] for row in rounds], 1.0, color="#9db7d5", label="load")
    budgets = [row["budget"] or float("nan") for row in rounds]
    axes.step(numbers, budgets, "k--", where="mid", label="threshold")
    axes.yaxis.set_major_formatter(EngFormatter("B"))
    axes.set_ylabel("bytes a round")
    axes.legend(frameon=False, ncols=2)


def draw_weights(axes: Axes, rounds: Rounds) -> None:
    for key, label in WEIGHTS.items():
        axes.plot([row["round"] for row in rounds], [row[key] for row in rounds], label=label)
    axes.set(xlabel="round", ylabel="weight")
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False, ncols=4)
