"""The small client, installed afresh: its size, its start, its memory, and what it learns."""

import json
import os
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from benchmarks.context import Context
from benchmarks.overhead.harness import readings
from benchmarks.overhead.job import Job
from fedmq.reporting.tabulate import markdown, mean_and_std
from fedmq_broker.local.broker import LocalBroker

ROOT = Path(__file__).parents[3]
REPEATS = range(3)
ZERO_2_BYTES = 256 * 2**20
_CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def installed(context: Context) -> Path:
    """The command, in a fresh environment under --out."""
    return _installed_in(context.out.resolve() / "edge-venv")


@cache
def _installed_in(home: Path) -> Path:
    venv.create(home, with_pip=True, clear=True)
    command: list[str | Path] = [home / "bin/pip", "install", "-q", ROOT / "edge_client"]
    subprocess.run(command, check=True, env=_CLEAN)
    return home / "bin/fedmq-edge"


@contextmanager
def _aggregator(*flags: str) -> Iterator[tuple[str, Path]]:
    """The broker's flag and the run's folder, once the aggregator listens."""
    with LocalBroker() as broker, tempfile.TemporaryDirectory() as out:
        url = f"--broker={broker.endpoint}"
        command = [sys.executable, "-m", "fedmq", "aggregator", url, f"--out={out}", *flags]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                port = str(broker.endpoint.port)
                subprocess.check_output(
                    ["mosquitto_sub", "-p", port, "-C", "1", "-t", "fedmq/+/round"]
                )
                yield url, Path(out)
                process.wait()
            finally:
                process.kill()


def _measured(command: Sequence[object]) -> tuple[float, float]:
    """A client's seconds until it has joined, and its peak MiB."""
    started, ready, peak = time.monotonic(), 0.0, 0.0
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, env=_CLEAN
    ) as client:
        assert client.stdout
        for line in client.stdout:
            ready = ready or (time.monotonic() - started) * line.startswith("Joined")
            peak = max(peak, _peak_mib(client.pid))
    if client.returncode:
        raise RuntimeError(f"the client failed with status {client.returncode}")
    return ready, peak


def _peak_mib(pid: int) -> float:
    rows = Path(f"/proc/{pid}/status").read_text().splitlines()
    return max((int(row.split()[1]) / 1024 for row in rows if row.startswith("VmHWM")), default=0)


def _mnist(context: Context) -> list[str]:
    folder = context.data_folders["mnist"]
    return ["--dataset=mnist", *([f"--data-dir={folder}"] if folder else [])]


def small_client(context: Context) -> str:
    """Each client joins a run that has already exported its model for the one before."""
    edge, mnist = installed(context), _mnist(context)
    files = (file for file in edge.parent.parent.rglob("*") if not file.is_symlink())
    size = sum(file.stat().st_size for file in files if file.is_file()) / 1e6
    table = [f"--dataset={ROOT / 'scripts/stress/room.csv'}", "--label=occupancy"]
    if data := context.data_folders["data"]:
        table = [f"--dataset={data / 'csv/occupancy-datatraining.csv'}", "--label=Occupancy"]
    cnn, tenth = (
        [*mnist, "--augment=fedfa", "--rounds=2"],
        [*mnist, "--shard=0/10", "--partition=iid"],
    )
    zero_2 = ["taskset", "-c", "0", "prlimit", f"--data={ZERO_2_BYTES}"]
    jobs: dict[str, tuple[list[str], list[object]]] = {
        "fedmq-edge, cnn with FedFA": (cnn, [edge, *tenth]),
        "the same, on one core in 256 MiB": (cnn, [*zero_2, edge, *tenth]),
        "fedmq-edge, mlp on a table": ([*table, "--model=mlp", "--rounds=5"], [edge, *table]),
        "fedmq client, cnn with FedFA": (cnn, [sys.executable, "-m", "fedmq", "client", *tenth]),
    }
    rows = []
    for name, (flags, client) in jobs.items():
        seconds, peaks = zip(*(_one_client(flags, client) for _ in REPEATS), strict=True)
        rows.append(
            {
                "client": name,
                "seconds to join": mean_and_std(seconds),
                "peak MiB": mean_and_std(peaks, 0),
            }
        )
    rows.append(
        {"client": "Flower with PyTorch, cnn", "seconds to join": "", "peak MiB": _flower(context)}
    )
    return f"{markdown(rows)}\nThe environment takes {size:.0f} MB, pip included.\n"


def _one_client(flags: list[str], client: list[object]) -> tuple[float, float]:
    with _aggregator(*flags, "--clients=2", "--policy=always") as (url, _):
        first = [*map(str, client), url, "--name=first"]
        with subprocess.Popen(first, stdout=subprocess.PIPE, text=True, env=_CLEAN) as before:
            assert before.stdout
            # A table's columns are agreed only once both clients are there.
            wanted = "Read" if "--model=mlp" in flags else "Joined"
            next(line for line in before.stdout if line.startswith(wanted))
            return _measured([*client, url, "--name=second"])


def _flower(context: Context) -> str:
    folder = context.data_folders["mnist"]
    job = Job(1, 2, mnist=str(folder.resolve()) if folder else None)
    return mean_and_std([list(readings("flower", job))[-1].client_mib for _ in REPEATS], 0)


def mixed(context: Context) -> str:
    """Real processes: MNIST, 12,000 examples, `cnn`, 4 clients, 15 rounds."""
    small, full = [str(installed(context))], [sys.executable, "-m", "fedmq", "client"]
    fleets = {"all PyTorch": [full] * 4, "two of four small": [small, full] * 2}
    rows = []
    for name, fleet in fleets.items():
        scores = [100 * _accuracy(context, fleet, seed) for seed in REPEATS]
        rows.append({"fleet": name, "test accuracy, %": mean_and_std(scores)})
    return markdown(rows)


def _accuracy(context: Context, fleet: list[list[str]], seed: int) -> float:
    data = [*_mnist(context), "--samples=12000", f"--seed={seed}", "--threads=1"]
    with _aggregator(*data, "--clients=4", "--rounds=15") as (url, out):
        commands = ([*client, *data, url, f"--shard={at}/4"] for at, client in enumerate(fleet))
        for client in [
            subprocess.Popen(c, stdout=subprocess.DEVNULL, env=_CLEAN) for c in commands
        ]:
            client.wait()
        while (out / "presence.json").exists():  # until the aggregator has written its results
            time.sleep(0.1)
        return float(json.loads((out / "summary.json").read_text())["test_accuracy"])


def unlike(context: Context) -> str:
    """Six small clients on MNIST, of which three are 8 times slower, under a budget."""
    small = sys.executable, "-c", "from fedmq_client.cli.edge import main; main()"
    budget, data = 22_000, [*_mnist(context), "--samples=6000", "--partition=iid"]
    with _aggregator(*data, "--clients=6", "--rounds=40", f"--budget={budget}") as (url, out):
        flags = ([url, *data, "--slow=3:8", f"--shard={at}/6", "--threads=1"] for at in range(6))
        for client in [
            subprocess.Popen([*small, *own], stdout=subprocess.DEVNULL) for own in flags
        ]:
            client.wait()
        while (out / "presence.json").exists():
            time.sleep(0.1)
        summary = json.loads((out / "summary.json").read_text())
    late = summary["rounds"][10:]
    joins = [int(name.removeprefix("client-")) for row in late for name in row["joined"]]
    row = {
        "slow clients' join rate, %": f"{100 * sum(at < 3 for at in joins) / 3 / len(late):.0f}",
        "fast clients'": f"{100 * sum(at >= 3 for at in joins) / 3 / len(late):.0f}",
        "mean load / budget": f"{sum(row['bytes'] for row in late) / len(late) / budget:.2f}",
        "CPU seconds of each": ", ".join(f"{c['compute_seconds']:.1f}" for c in summary["clients"]),
        "highest β": f"{max(row['beta'] for row in late):.2f}",
        "test accuracy, %": f"{100 * summary['test_accuracy']:.1f}",
    }
    return markdown([row])
