"""Rows of results as CSV, as Markdown, or for a terminal."""

import io
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from fedmq_shared.cli.csv_text import write_csv
from fedmq_shared.storage.durable import replacing


def mean_and_std(values: Sequence[float], digits: int = 2) -> str:
    """Format values as their mean ± their sample standard deviation."""
    mean = f"{statistics.fmean(values):.{digits}f}"
    return f"{mean} ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else mean


def markdown(rows: Sequence[Mapping[str, object]]) -> str:
    """A Markdown table, headed by the first row's keys."""
    lines: list[list[object]] = [
        list(rows[0]),
        ["---"] * len(rows[0]),
        *(list(row.values()) for row in rows),
    ]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def save_csv(rows: Iterable[Mapping[str, Any]], file: Path) -> None:
    text = io.StringIO()
    write_csv(rows, text)
    with replacing(file, durable=False) as stream:
        stream.write(text.getvalue().encode(errors="replace"))


def print_table(rows: Sequence[dict[str, Any]], headings: dict[str, str], stream: TextIO) -> None:
    """Print the columns that `headings` names, aligned for a terminal."""
    columns = []
    for key, heading in headings.items():
        values = (row[key] for row in rows)
        cells = [heading, *(f"{v:.3f}" if isinstance(v, float) else str(v) for v in values)]
        align = str.ljust if rows and isinstance(rows[0][key], str) else str.rjust
        width = max(map(len, cells))
        columns.append([align(cell, width) for cell in cells])
    head, *lines = ("  ".join(cells) for cells in zip(*columns, strict=True))
    rule = ("─" if (stream.encoding or "utf").lower().startswith("utf") else "-") * len(head)
    stream.writelines(f" {line}".rstrip() + "\n" for line in ("", head, rule, *lines, ""))
