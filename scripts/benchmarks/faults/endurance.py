"""Real processes under `kill -9`, and over thousands of rounds. Linux only."""

import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from itertools import pairwise
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from benchmarks.context import Context
from fedmq.local.federation import Federation
from fedmq.local.launcher import open_launch
from fedmq.reporting import audit
from fedmq.reporting.tabulate import markdown
from fedmq_aggregator.records import ClosedRound
from fedmq_aggregator.storage import database, summary
from fedmq_broker.local.broker import LocalBroker
from fedmq_shared.errors import FedmqError

KILLS, CLIENTS, ROUNDS = 100, 4, 220
SEEDS = range(2)
SOAK_ROUNDS, SOAK_STRETCH = 2000, 400
_STALL_SECONDS = 180

# Each role is the real command line, forked once PyTorch is imported, so a restart is quick.
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["fedmq.cli", "fedmq.runtime.serving", "fedmq.runtime.clients"])


def _command_line(arguments: Sequence[str], log: Path) -> None:
    from fedmq.cli import main

    sys.argv = ["fedmq", *arguments]
    sys.stdout = sys.stderr = log.open("a", buffering=1)
    main()


class _Cluster:
    """An aggregator and its clients as processes, which can be killed and started again."""

    def __init__(self, folder: Path, flags: Sequence[str], broker: LocalBroker) -> None:
        self.run = folder / "aggregator"
        self._folder, self._broker = folder, broker
        self._flags = [*flags, f"--broker={broker.endpoint}", "--threads=1"]
        self._roles = {f"client-{n}": ["client", f"--shard={n}/{CLIENTS}"] for n in range(CLIENTS)}
        self._roles["aggregator"] = ["aggregator", f"--clients={CLIENTS}", f"--rounds={ROUNDS}"]
        self.processes: dict[str, BaseProcess] = {}

    def start(self, *names: str) -> None:
        for name in names or self._roles:
            arguments = [*self._roles[name], *self._flags, f"--out={self._folder / name}"]
            log = self._folder / f"{name}.log"
            self.processes[name] = _forks.Process(target=_command_line, args=(arguments, log))
            self.processes[name].start()

    def kill_and_restart(self, name: str) -> None:
        if name == "broker":
            psutil.Process(self._broker.child.pid).children()[0].kill()
            self._broker.child.stop()
            self._broker.start()
        else:
            self.processes[name].kill()
            self.processes[name].join()
            self.start(name)

    def stop(self) -> None:
        for process in self.processes.values():
            process.kill()

    def await_round(self, number: int) -> int:
        """Returns the last closed round."""
        seen, give_up_at = -1, 0.0
        while (closed := self._closed()) < number:
            if closed > seen:
                seen, give_up_at = closed, time.monotonic() + _STALL_SECONDS
            if time.monotonic() > give_up_at or any(p.exitcode for p in self.processes.values()):
                raise RuntimeError(f"The run stopped after round {closed}. See {self._folder}.")
            time.sleep(0.05)
        return closed

    def _closed(self) -> int:
        try:
            with database.Database(self.run, read_only=True) as stored:
                return stored.state().round
        except FedmqError:  # it has not been made yet
            return 0


def _disturbed(context: Context, seed: int, kills: int) -> dict[str, Any]:
    context.out.mkdir(parents=True, exist_ok=True)
    folder, mnist = Path(tempfile.mkdtemp("", "chaos-", context.out)), context.data_folders["mnist"]
    flags = ["--dataset=mnist", "--samples=24000", "--model=mlp", f"--seed={seed}"]
    rng, killed = random.Random(seed), Counter[str]()
    with ExitStack() as stack:
        flags += [f"--data-dir={mnist}"] if mnist else []
        cluster = _Cluster(folder, flags, stack.enter_context(LocalBroker()))
        stack.callback(cluster.stop)
        cluster.start()
        for kill in range(kills):  # spread over the run, each at a random instant of a round
            if cluster.await_round(1 + kill * (ROUNDS - 20) // kills) == ROUNDS:
                break
            time.sleep(rng.uniform(0, 0.15))
            victim = rng.choice(["aggregator", "broker", f"client-{rng.randrange(CLIENTS)}"])
            cluster.kill_and_restart(victim)
            killed[victim.partition("-")[0]] += 1
        cluster.await_round(ROUNDS)
        cluster.processes["aggregator"].join()
    results = json.loads((cluster.run / summary.FILE).read_text())
    return {
        "seed": seed,
        "kills": ", ".join(f"{count} {kind}" for kind, count in sorted(killed.items())) or "none",
        "test accuracy, %": f"{100 * results['test_accuracy']:.2f}",
        "ledger": audit.verify(cluster.run).partition(".")[0],
    }


def chaos(context: Context) -> str:
    os.environ["OMP_NUM_THREADS"] = "1"
    return markdown([_disturbed(context, seed, kills) for seed in SEEDS for kills in (0, KILLS)])


def soak(context: Context) -> str:
    """The aggregator is this process."""
    samples: list[dict[str, Any]] = []

    @cache
    def client() -> psutil.Process:
        return psutil.Process(launch.clients.children[0].pid).children()[0]

    def measure(_: ClosedRound) -> None:
        sample = {"seconds": time.monotonic(), "cpu": time.process_time()}
        for role, process in (("aggregator", psutil.Process()), ("client", client())):
            sample[f"{role}, MiB"] = process.memory_info().rss // 2**20
            sample[f"{role}, descriptors"] = process.num_fds()
        samples.append(sample)

    context.out.mkdir(parents=True, exist_ok=True)
    folder = tempfile.mkdtemp("", "soak-", context.out)
    settings = context.settings(model="mlp", clients=4, rounds=SOAK_ROUNDS + 1, out=folder)
    with open_launch(Federation.named(settings)) as launch:
        launch.server.run.on_commit.append(measure)
        for index in range(4):
            launch.clients.start(index, launch.broker)
        launch.driver.run()
    rows = []
    for start in range(0, SOAK_ROUNDS, SOAK_STRETCH):
        first, *_, last = stretch = samples[start : start + SOAK_STRETCH + 1]
        lengths = [
            1000 * (after["seconds"] - before["seconds"]) for before, after in pairwise(stretch)
        ]
        rows.append(
            {"rounds": f"{start + 1} to {start + SOAK_STRETCH}"}
            | {"median round, ms": f"{statistics.median(lengths):.1f}"}
            | {"aggregator CPU, ms": f"{1000 * (last['cpu'] - first['cpu']) / SOAK_STRETCH:.1f}"}
            | {key: value for key, value in last.items() if "," in key}
        )
    return markdown(rows)
