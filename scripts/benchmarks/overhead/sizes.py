"""How the dashboard and the table reader cope with a great deal."""

import json
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.context import Context
from benchmarks.overhead.training import peak_mib
from fedmq.reporting.dashboard.history import History
from fedmq.reporting.tabulate import markdown, mean_and_std
from fedmq_aggregator.records import Change, Choice, ClosedRound, Entry
from fedmq_aggregator.storage import ledger
from fedmq_aggregator.storage.database import Database
from fedmq_shared.config.toml_files import write_toml

CLIENTS, ROUNDS = 1000, 2000
REPEATS = range(3)


def _made_up_round(number: int, rng: np.random.Generator, clients: int) -> ClosedRound:
    names, lots = np.array([f"pi-{n}" for n in range(clients)]), rng.random(clients)
    away = (np.arange(clients) * 20 // clients + number // 200) % 20 == 0
    joined, skipped = (names[~away & mask].tolist() for mask in (lots < 0.4, lots >= 0.4))
    row = {"round": number, "seconds": 9.0 * number, "accuracy": 0.9 - 0.8 / (1 + number / 50)}
    lists = {"joined": joined, "skipped": skipped, "uploads": joined, "declined": []}
    rest = {"bytes": 6000 * len(joined), "budget": 2_500_000, "failures": {}}
    weights = {"alpha": 0.5, "beta": 0.3, "gamma": 0.2}
    costs = {"bytes_up": 2000, "bytes_down": 4000, "transfer_seconds": 0.1, "cpu_share": 0.9}
    return ClosedRound(
        row | lists | rest | weights | {"offline": names[away].tolist()},
        [Choice(number, name, "joined", "policy", 0.0, 0.1) for name in joined]
        + [Choice(number, name, "skipped", "policy", 0.1, 0.0) for name in skipped],
        [Change("alpha", 0.1, 0.1, "made up")],
        [Entry(number, name, number, "accepted")._replace(**costs) for name in joined],  # type: ignore[arg-type]
    )


def make_up_run(folder: Path, clients: int, rounds: int) -> None:
    """Write the database of a run of made-up rounds, or go on with the one that is there."""
    folder.mkdir(parents=True, exist_ok=True)
    write_toml(folder / "settings.toml", {"rounds": rounds})
    with Database(folder, durable=False) as database, database.transaction():
        database.set_fact("run", {"id": "00", "identity": {}, "layout": "", "origin": ""})
        state, rng = database.state(), np.random.default_rng(0)
        while state.round < rounds:
            state.round += 1
            closed = _made_up_round(state.round, rng, clients)
            database.add_round(closed, ledger.append(state, closed.entries))
        database.set_state(state)


def dashboard(context: Context) -> str:
    """On a run of made-up rounds, which is kept under --out to look at."""
    folder = context.out / "large-run"
    make_up_run(folder, CLIENTS, ROUNDS)
    seconds: dict[str, list[float]] = {"first read": [], "each refresh": [], "one device": []}
    for _ in REPEATS:
        history, marks = History(folder), [time.process_time()]
        for after in (0, ROUNDS):
            history.refresh()
            json.dumps(history.view(after))
            marks.append(time.process_time())
        json.dumps(history.device("pi-500"))
        for found, taken in zip(
            seconds.values(), np.diff([*marks, time.process_time()]), strict=True
        ):
            found.append(taken)
    return markdown([{"request": name, "CPU s": mean_and_std(s, 3)} for name, s in seconds.items()])


_READ = """
import importlib, pathlib, sys, time
file, clock, *tree = map(pathlib.Path, sys.argv[1:])
sys.path[:0] = [str(folder) for each in tree for folder in each.iterdir() if folder.is_dir()]
is_in_app = any((each / "app/fedmq/data").is_dir() for each in tree)  # as in the first release
paths = importlib.import_module("fedmq.data.paths" if is_in_app else "fedmq_shared.data.paths")
from fedmq_shared.config.loading import resolve
started = time.process_time()
paths.read_records(file, resolve({"group": "device"}))
clock.write_text(str(time.process_time() - started))
"""
_LOGS = {  # the first time, and the decimals of each measurement
    "row numbers, 4 decimals": (np.int64(0), 4),
    "ISO times, 4 decimals": (np.datetime64("2026-01-01T00:00:00"), 4),
    "Unix times, 7 decimals": (np.int64(1_767_225_600), 7),
}


def table(context: Context) -> str:
    """A million rows, by this reader and by turns by that of the source tree under --against.

    The memory is that above what reading a hundred rows takes, which is mostly imports.
    """
    readers: dict[str, list[str]] = {"": []}
    if other := context.data_folders.get("against"):
        readers[f", {other.name}"] = [str(other)]
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        small, large, clock = (Path(folder, name) for name in ("a.csv", "b.csv", "seconds"))

        def cost(file: Path, tree: list[str]) -> tuple[float, float]:
            return peak_mib(_READ, str(file), str(clock), *tree), float(clock.read_text())

        for name, form in _LOGS.items():
            _write_log(small, 100, *form)
            _write_log(large, 1_000_000, *form)
            runs = np.array([[cost(large, tree) for tree in readers.values()] for _ in REPEATS])
            rows.append({"log": name})
            for (whose, tree), (mib, seconds) in zip(
                readers.items(), runs.transpose(1, 2, 0), strict=True
            ):
                rows[-1][f"CPU s{whose}"] = mean_and_std(seconds.tolist())
                rows[-1][f"MiB{whose}"] = mean_and_std((mib - cost(small, tree)[0]).tolist(), 0)
    return markdown(rows)


def _write_log(file: Path, count: int, start: np.generic, decimals: int) -> None:
    rng = np.random.default_rng(0)
    times = (np.arange(count) + np.array(start)).astype(str).tolist()
    others = np.c_[rng.integers(0, 4, (count, 2)), rng.random((count, 5))]
    form = "%s,%d,%d" + f",%.{decimals}f" * 5 + "\n"
    with file.open("w") as out:
        out.write("time,device,label,a,b,c,d,e\n")
        out.writelines(form % (at, *row.tolist()) for at, row in zip(times, others, strict=True))
