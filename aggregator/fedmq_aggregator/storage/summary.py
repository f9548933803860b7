"""summary.json: the run's results for people and scripts. The database is the record."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from fedmq_aggregator.records import by_number
from fedmq_aggregator.storage.database import Database
from fedmq_aggregator.storage.display_names import load_display_names
from fedmq_shared.protocol.messages import EvalResult
from fedmq_shared.storage import replacing

FORMAT = 1
FILE = "summary.json"


class Scores(msgspec.Struct):
    """The model's latest scores on the test data, and the metric that they are in."""

    test_accuracy: float | None = None
    test_balanced_accuracy: float | None = None
    metric: str = "accuracy"
    test_metric: str | None = None  # where it is not `metric`
    model_round: int | None = None  # where the run ended with its best model, and not its last


def write_summary(
    folder: Path,
    database: Database,
    *,
    test_accuracy: float | None,
    test_balanced_accuracy: float | None,
    metric: str,
    model_bytes: int,
    test_metric: str | None = None,
    kept_round: int | None = None,
    kinds: Mapping[str, str],
    more: Mapping[str, object] | None = None,
    evaluations: Mapping[str, EvalResult] | None = None,
) -> None:
    """Store the test scores in the database, and write the file from it."""
    scores = msgspec.structs.asdict(
        Scores(test_accuracy, test_balanced_accuracy, metric, test_metric, kept_round)
    )
    if scores != database.fact("scores"):
        with database.transaction():
            database.set_fact("scores", scores)
    state, local = database.state(), database.fact("local_accuracy") or {}
    found = evaluations or {}  # format 1 kept the devices' scores in `local`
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
        "model_round": kept_round or state.round,
        **(more or {}),
        "model_bytes": model_bytes,
        "bytes_up": state.bytes_up + other_up,
        "bytes_down": state.bytes_down + other_down,
        "bytes_outside_rounds": other_up + other_down,
        "seconds": state.seconds,
        "ledger_head": state.ledger_head,
        "clients": clients,
    }
    with replacing(folder / FILE) as file:
        file.writelines(part.encode() for part in _json_parts(head, database.round_texts()))


def _json_parts(head: Mapping[str, Any], rounds: Iterable[str]) -> Iterator[str]:
    """One JSON object in pieces, so that a long run's rounds are never all in memory."""
    yield "{"
    yield ", ".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in head.items())
    yield ',\n"rounds": ['
    for number, row in enumerate(rounds):
        yield f"{',' if number else ''}\n{row}"
    yield "]}\n"


def read_scores(database: Database) -> Scores:
    """The stored test scores. A run of format 1 has them only in its summary.json."""
    if stored := database.fact("scores"):
        return msgspec.convert(stored, Scores)
    try:
        return msgspec.json.decode(database.path.with_name(FILE).read_bytes(), type=Scores)
    except (OSError, msgspec.DecodeError):
        return Scores()
