"""What ten times the clients, the model or the rounds cost, and what a second worker saves."""

import io
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

from benchmarks.context import Context
from benchmarks.overhead.harness import Reading, readings
from benchmarks.overhead.job import Job
from benchmarks.overhead.sizes import make_up_run
from fedmq.cli.group import fedmq
from fedmq.reporting.tabulate import markdown, mean_and_std
from fedmq_broker.local.broker import free_port
from fedmq_broker.local.process import Child
from fedmq_shared.config.toml_files import write_toml

REPEATS = range(2)
WARM_UP = 2
STUDY = {
    "seeds": [0, 1],
    "settings": {"rounds": 15, "policy": "always"},
    "variants": [{"name": "auto"}, {"name": "int8", "settings": {"codec": "int8"}}],
}
_LOOPBACK = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]


def scale(context: Context) -> str:
    return "\n".join([fleet_growth(), model_growth(), ledger_growth(context)])


def fleet_growth() -> str:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 8192), most_files))
    runs: dict[int, list[list[Reading]]] = {100: [], 1000: []}
    for _ in REPEATS:
        for clients, found in runs.items():
            found.append(list(readings("fedmq", Job(clients, 6, 100))))
    rows = _growth("clients", "CPU ms a round", {n: list(map(_cpu_ms, runs[n])) for n in runs})
    for row, (clients, found) in zip(rows, runs.items(), strict=True):
        each = [_cpu_ms(run, "server_cpu") / clients for run in found]
        row["aggregator CPU ms an update"] = mean_and_std(each)
        row["updates accepted"] = ", ".join(str(sum(r.updates for r in run)) for run in found)
        row["seconds for 6 rounds"] = mean_and_std([run[-1].seconds for run in found], 1)
    return markdown(rows)


def model_growth() -> str:
    spent: dict[int, list[float]] = {1_000_000: [], 10_000_000: []}
    for _ in REPEATS:
        for parameters, found in spent.items():
            found.append(_cpu_ms(list(readings("fedmq", Job(2, 15, parameters)))))
    return markdown(_growth("parameters", "CPU ms a round", spent))


def ledger_growth(context: Context) -> str:
    """Of 20 clients. The command runs in this process, so that its imports do not count."""
    spent: dict[int, list[float]] = {500: [], 5000: []}
    for rounds in spent:
        make_up_run(context.out / f"ledger-{rounds}", 20, rounds)
    for _ in range(6):
        for rounds, found in spent.items():
            began = time.process_time()
            with redirect_stdout(io.StringIO()):
                fedmq(["ledger", str(context.out / f"ledger-{rounds}")], standalone_mode=False)
            found.append(1000 * (time.process_time() - began))
    warm = {rounds: found[1:] for rounds, found in spent.items()}
    return markdown(_growth("rounds", "CPU ms of `fedmq ledger`", warm))


def _cpu_ms(run: Sequence[Reading], of: str = "cpu") -> float:
    """Of one round, after the first few."""
    seconds: float = getattr(run[-1], of) - getattr(run[WARM_UP - 1], of)
    return 1000 * seconds / (len(run) - WARM_UP)


def _growth(size: str, cost: str, found: Mapping[int, Sequence[float]]) -> list[dict[str, str]]:
    least = statistics.fmean(found[min(found)])
    return [
        {
            size: f"{count:,}",
            cost: mean_and_std(values, 0),
            "times the first": f"{statistics.fmean(values) / least:.1f}",
        }
        for count, values in found.items()
    ]


def cluster(_context: Context) -> str:
    """The same study on one Dask worker, and then on two."""
    from distributed import Client

    seconds: dict[int, list[float]] = {1: [], 2: []}
    with ExitStack() as stack:
        home, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
        address = f"tcp://127.0.0.1:{port}"

        def start(name: str, *arguments: str) -> None:
            command = [sys.executable, "-m", "dask", *arguments, *_LOOPBACK]
            stack.callback(Child(command, home / f"{name}.log").stop)

        write_toml(study := home / "study.toml", STUDY)
        start("scheduler", "scheduler", f"--port={port}")
        client = stack.enter_context(Client(address, timeout=60))
        for workers, found in seconds.items():
            start(f"worker-{workers}", "worker", address, "--nthreads=1", "--no-nanny")
            client.wait_for_workers(workers)
            for repeat in range(2):
                out, began = home / f"{workers}-{repeat}", time.monotonic()
                command = [sys.executable, "-m", "fedmq", "compare", str(study)]
                command += [f"--cluster={address}", f"--out={out}"]
                subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
                found.append(time.monotonic() - began)
        is_same = len({table.read_text() for table in home.glob("*/table.csv")}) == 1
    return markdown(
        [
            {
                "workers": workers,
                "seconds": mean_and_std(found, 1),
                "times sooner": f"{statistics.fmean(seconds[1]) / statistics.fmean(found):.2f}",
                "same figures": "yes" if is_same else "no",
            }
            for workers, found in seconds.items()
        ]
    )
