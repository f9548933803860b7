"""The ledger's rows: one for each upload, each hashed together with the one before.

A row says which format wrote it, and is always hashed by that format's rule. So the ledger can
gain columns, and old rows still verify.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from fedmq_aggregator.records import Entry
from fedmq_aggregator.state import ClientRecord, ServerState
from fedmq_shared.protocol.messages import RECEIPT_HASH_BYTES, Receipt

Row = Mapping[str, Any]
"""A row's cells by column: those of an `Entry`, and `number`, `format` and `hash`."""

HASH_FORMAT = 2
_JSON = json.JSONEncoder(separators=(",", ":"), default=repr)

FIRST_COLUMNS = (
    *("round", "client", "joined", "verdict", "reason", "examples", "staleness", "share"),
    *("raw_gain", "gain", "communication", "compute", "alpha", "beta", "gamma", "bonus", "pay"),
    *("reputation", "bytes_down", "bytes_up", "transfer_seconds", "train_seconds", "cpu_share"),
    *("memory_mib", "battery", "temperature"),
)
COLUMNS = (
    *FIRST_COLUMNS,
    *("reward", "augmented", "credibility", "epsilon"),
    *("work", "counted_bytes", "charge"),
)
"""Where each field of an `Entry` is stored. A new one needs a default of None, and a migration."""


def append(state: ServerState, entries: Iterable[Entry]) -> list[Row]:
    """Add entries to the ledger's head and to their clients' totals. Returns the rows to store."""
    rows: list[Row] = []
    for entry in entries:
        state.ledger_length += 1
        row = dict(zip(COLUMNS, entry, strict=True), number=state.ledger_length, format=HASH_FORMAT)
        row["hash"] = state.ledger_head = chained_hash(state.ledger_head, row)
        state.clients.setdefault(entry.client, ClientRecord()).add(entry)
        rows.append(row)
    return rows


def entry_of(row: Row) -> Entry:
    """The entry in a row of any format. Raises `msgspec.ValidationError` if a cell is damaged."""
    cells = {column: row.get(column) for column in COLUMNS}
    if cells["augmented"] in (0, 1):  # SQLite has no booleans
        cells["augmented"] = bool(cells["augmented"])
    return msgspec.convert(list(cells.values()), Entry)


def receipt_of(row: Row) -> Receipt:
    """What the client is told of a row."""
    entry = entry_of(row)
    assert entry.verdict != "settled"
    return Receipt(
        entry.joined,
        entry.round,
        entry.verdict,
        entry.gain,
        entry.pay,
        entry.communication,
        entry.compute,
        entry.reason,
        hash=bytes.fromhex(row["hash"])[:RECEIPT_HASH_BYTES],
        augmented=bool(entry.augmented),
    )


def chained_hash(previous: str, row: Row) -> str:
    """The hash that a row must have, after a row with the hash `previous`."""
    cells = {name: value for name, value in row.items() if name != "hash" and value is not None}
    if cells.keys() <= {"number", *FIRST_COLUMNS}:
        # Format 1: its columns by position, with every number as a float.
        content = [_as_float(row.get(column)) for column in FIRST_COLUMNS]
    else:
        # Format 2: every cell that is not empty, by name.
        content = [{name: _as_whole(cells[name]) for name in sorted(cells)}]
    return hashlib.sha256(_JSON.encode([previous, *content]).encode()).hexdigest()


# SQLite keeps a number's value, but not always its type or the sign of zero.


def _as_float(value: object) -> object:
    return float(value) + 0.0 if isinstance(value, int | float) else value


def _as_whole(value: object) -> object:
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    return int(value) if isinstance(value, bool) else value
