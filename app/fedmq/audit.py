"""A run's ledger, for reading: entries, totals, fairness and the aggregator's own payoff."""

import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedmq_aggregator.database import Database
from fedmq_aggregator.ledger import first_fault
from fedmq_aggregator.summary import by_number
from fedmq_shared.errors import FedmqError, InputError

_SUMMED = ("gain", "bonus", "pay", "payoff")
_ENTRY_COLUMNS = {
    "round": "round",
    "client": "client",
    "verdict": "verdict",
    "gain": "ΔQ",
    "communication": "C",
    "compute": "L",
    "alpha": "α",
    "beta": "β",
    "gamma": "γ",
    "bonus": "bonus",
    "pay": "pay",
    "payoff": "payoff",
}


def verify(folder: Path) -> str:
    with Database(folder, read_only=True) as database, database.transaction():
        books = database.books()
        if fault := first_fault(database.entries(), books.ledger_length, books.ledger_head):
            raise FedmqError(f"The ledger does not verify: {fault}.")
    return f"All {books.ledger_length} entries verify. The last hash is {books.ledger_head}."


def fairness(pays: Sequence[float]) -> float:
    """Jain's index: 1 when all are paid alike, 1/n when one gets everything. Debts count as 0."""
    earned = [max(0.0, pay) for pay in pays]
    squares = sum(pay * pay for pay in earned)
    return sum(earned) ** 2 / (len(earned) * squares) if squares else 1.0


def statement(folder: Path, client: str | None = None) -> dict[str, Any]:
    with Database(folder, read_only=True) as database, database.transaction():
        names = sorted(database.books().accounts, key=by_number)
        rows: list[dict[str, Any]] = [
            e._asdict() | {"payoff": e.payoff, "hash": h} for e, h in database.entries()
        ]
        changes = [{"round": number, **change._asdict()} for number, change in database.changes()]
    if client is not None and client not in names:
        raise InputError(f"{folder} has no client {client!r}. It has: {', '.join(names[:20])}.")
    totals: dict[str, dict[str, Any]] = {
        name: {"client": name, "updates": 0} | dict.fromkeys(_SUMMED, 0.0) for name in names
    }
    for row in rows:
        total = totals[row["client"]]
        total["updates"] += 1
        for key in _SUMMED:
            total[key] += row[key]
    return {
        "entries": [row for row in rows if client in (None, row["client"])],
        "totals": [total for name, total in totals.items() if client in (None, name)],
        "fairness": fairness([total["pay"] for total in totals.values()]),
        "aggregator_payoff": sum(row["gain"] - row["pay"] for row in rows),
        "changes": changes,
    }


def write_json(report: dict[str, Any], stream: TextIO) -> None:
    json.dump(report, stream, indent=1)
    stream.write("\n")


def write_csv(rows: Iterable[Mapping[str, Any]], stream: TextIO) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    for number, row in enumerate(rows):
        if not number:
            writer.writerow(row)
        writer.writerow(map(as_text_cell, row.values()))


def as_text_cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    is_formula = is_formula and not re.fullmatch(r"-[0-9]+", str(value))
    return f"'{value}" if is_formula else value


def write_tables(report: dict[str, Any], stream: TextIO) -> None:
    print_table(report["entries"], _ENTRY_COLUMNS, stream)
    totals = {key: _ENTRY_COLUMNS.get(key, key) for key in ("client", "updates", *_SUMMED)}
    print_table(report["totals"], totals, stream)
    stream.write(f"Fairness (Jain's index of pay): {report['fairness']:.3f}\n")
    stream.write(f"Aggregator's payoff (gain bought less pay): {report['aggregator_payoff']:.3f}\n")


def write_changes(report: dict[str, Any], stream: TextIO) -> None:
    columns = ("round", "weight", "old", "new", "reason")
    print_table(report["changes"], dict(zip(columns, columns, strict=True)), stream)


def print_table(rows: Sequence[dict[str, Any]], headings: dict[str, str], stream: TextIO) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for key, heading in headings.items():
        is_text = bool(rows) and isinstance(rows[0][key], str)
        table.add_column(heading, justify="left" if is_text else "right")
    for row in rows:
        cells = (row[key] for key in headings)
        table.add_row(*(Text(f"{c:.3f}" if isinstance(c, float) else str(c)) for c in cells))
    Console(file=stream, width=200).print(table)
