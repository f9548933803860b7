"""summary.json: the run's results for people and scripts. The database is the record."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from fedmq_aggregator.records import by_number, simulated_run_id
from fedmq_aggregator.storage.database import Database
from fedmq_aggregator.storage.display_names import load_display_names
from fedmq_shared.protocol.messages import EvalResult
from fedmq_shared.storage.durable import replacing

FORMAT = 1
FILE = "summary.json"
ENDLESS_ROUNDS = 1000  # the newest, which are all that a run with no end lists
_OLD_KEYS = (
    *("test_accuracy", "test_balanced_accuracy", "metrics", "test_metrics", "best_round"),
    *("baseline_accuracy", "test_baseline_accuracy", "device_accuracy"),
    *("worst_device", "worst_accuracy"),
)


def write_summary(
    folder: Path,
    database: Database,
    scores: Mapping[str, Any],
    *,
    model_bytes: int,
    evaluations: Mapping[str, EvalResult],
    is_endless: bool = False,
) -> None:
    """Store the `scores`, and write the file from them and the database."""
    save_scores(database, scores)
    scores, kinds = {k: v for k, v in scores.items() if k != "kinds"}, scores["kinds"]
    state, local = database.state(), database.fact("local_accuracy") or {}
    found = evaluations  # format 1 kept the devices' scores in `local`
    display_names = load_display_names(database).clients
    clients = [
        {
            "name": name,
            "kind": kinds.get(name, "honest"),
            "examples": record.examples,
            "compute_seconds": record.compute_seconds,
            "paid": record.paid,
            "local_accuracy": found[name].accuracy if name in found else local.get(name),
            "personal_accuracy": found[name].personal if name in found else None,
            "alone_accuracy": found[name].alone if name in found else None,
            "epsilon": record.epsilon,
            "display_name": display_names.get(name, name),
        }
        for name, record in sorted(state.clients.items(), key=lambda item: by_number(item[0]))
    ]
    other_down, other_up = database.other_bytes()
    head = {
        "format": FORMAT,
        **scores,
        "model_round": scores["model_round"] or state.round,
        "model_bytes": model_bytes,
        "bytes_up": state.bytes_up + other_up,
        "bytes_down": state.bytes_down + other_down,
        "bytes_outside_rounds": other_up + other_down,
        "seconds": state.seconds,
        **_energy(database, state.joules),
        "ledger_head": state.ledger_head,
        "clients": clients,
    }
    after = state.round - ENDLESS_ROUNDS if is_endless else 0
    with replacing(folder / FILE) as file:
        file.writelines(part.encode() for part in _json_parts(head, database.round_texts(after)))


def _energy(database: Database, joules: float | None) -> dict[str, Any]:
    if joules is None:
        return {}
    run = database.fact("run")
    is_real = run["id"] != simulated_run_id(run["identity"]["seed"]).hex()
    return {"joules": joules, "joules_are_estimates": is_real}


def _json_parts(head: Mapping[str, Any], rounds: Iterable[str]) -> Iterator[str]:
    """One JSON object in pieces, so that a long run's rounds are never all in memory."""
    yield "{"
    yield ", ".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in head.items())
    yield ',\n"rounds": ['
    for number, row in enumerate(rounds):
        yield f"{',' if number else ''}\n{row}"
    yield "]}\n"


def save_scores(database: Database, scores: Mapping[str, Any]) -> None:
    """Store the file's keys that tell of the model, and under `kinds` the simulated bad clients.

    `model_round` is None unless the run ended with its best model, and not its last.
    """
    if scores != database.fact("scores"):
        with database.transaction():
            database.set_fact("scores", scores)


def read_scores(database: Database) -> dict[str, Any]:
    """What `save_scores` stored. Formats 1 and 2 have most of it only in summary.json."""
    stored: dict[str, Any] = database.fact("scores") or {}
    if "kinds" in stored:
        return stored
    found = {"metric_name": load_display_names(database).metric}
    with suppress(OSError, msgspec.DecodeError, LookupError, TypeError):
        text = database.path.with_name(FILE).read_bytes()
        parts = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        found |= {key: msgspec.json.decode(part) for key, part in parts.items() if key in _OLD_KEYS}
        clients = msgspec.json.decode(parts["clients"])
        stored["kinds"] = {c["name"]: c["kind"] for c in clients if c["kind"] != "honest"}
    return found | stored
