"""fedmq beside Flower, on real processes: time on a slow link, CPU and memory."""

import subprocess
import time
from contextlib import closing
from typing import Any

from benchmarks.context import Context, ratio
from benchmarks.overhead.harness import readings
from benchmarks.overhead.job import Job
from fedmq.experiments.compare import total_bytes
from fedmq.local.federation import Federation
from fedmq.local.launcher import run_here
from fedmq.reporting.tabulate import markdown, mean_and_std
from fedmq_broker.local.broker import TUNING, LocalBroker

REPEATS = range(3)
SMALL, LARGE = 62_500, 2_500_000
WARM_UP = 5
CONTENDERS = {"Flower": ("flower", "dense"), "dense": ("fedmq", "dense"), "auto": ("fedmq", "auto")}


def _against_flower(what: str, found: dict[str, list[float]], digits: int) -> list[dict[str, str]]:
    return [
        {
            "": name,
            what: mean_and_std(values, digits),
            "share of Flower's": ratio(values, found["Flower"]),
        }
        for name, values in found.items()
    ]


def slow_link(context: Context) -> str:
    folder = context.data_folders["mnist"]
    seconds: dict[str, list[float]] = {"Flower": [], "auto": []}
    for seed in REPEATS:
        for name, found in seconds.items():
            framework, codec = CONTENDERS[name]
            job = Job(
                4, 100, codec=codec, seed=seed, mnist=str(folder.resolve()) if folder else None
            )
            with closing(readings(framework, job, link_rate=100e3 / 8)) as rounds:
                found.append(next(r.seconds for r in rounds if (r.accuracy or 0) >= 0.95))
    return markdown(_against_flower("seconds to 95%", seconds, 1))


def cpu(_context: Context) -> str:
    rows: list[dict[str, str]] = []
    for parameters, rounds in ((SMALL, 300), (LARGE, 50)):
        spent: dict[str, list[float]] = {name: [] for name in CONTENDERS}
        for _ in REPEATS:
            for name, (framework, codec) in CONTENDERS.items():
                job = Job(4, WARM_UP + rounds, parameters, codec)
                found = list(readings(framework, job))
                spent[name].append(1000 * (found[-1].cpu - found[WARM_UP - 1].cpu) / rounds)
        size = {"model": f"{4 * parameters / 1e6:g} MB"}
        rows += [size | row for row in _against_flower("CPU ms a round", spent, 1)]
    return markdown(rows)


def memory(_context: Context) -> str:
    peaks = {
        name: [
            list(readings(framework, Job(16, 20, LARGE, codec)))[-1].server_mib for _ in range(2)
        ]
        for name, (framework, codec) in CONTENDERS.items()
    }
    return markdown(_against_flower("server's peak above idle, MiB", peaks, 0))


def counters(context: Context) -> str:
    """Our count against what Mosquitto says that it delivered."""
    rows: list[dict[str, Any]] = []
    with LocalBroker([*TUNING, "sys_interval 1"]) as broker:
        settings = context.settings(
            dataset="mnist", samples=6000, clients=4, broker=str(broker.endpoint)
        )
        run = run_here(Federation.named(settings)).summary
        time.sleep(2.5)
        command = ["mosquitto_sub", "-p", str(broker.endpoint.port), "-C", "1", "-t"]
        topics = {"delivered": "publish/bytes/sent", "with MQTT's own headers": "bytes/sent"}
        for name, topic in topics.items():
            count = int(subprocess.check_output([*command, f"$SYS/broker/{topic}"]))
            rows.append({"Mosquitto's counter": name, "bytes": count})
    ours = total_bytes(run)
    return markdown([row | {"ours": ours, "ratio": f"{ours / row['bytes']:.3f}"} for row in rows])
