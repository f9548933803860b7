"""Whether the devices' choices earn their keep: when to use FedFA, and when to train at all."""

import math
import statistics
from typing import Any

import numpy as np
import torch

import fedmq
from benchmarks.context import NO_DATA, SKEWED_FASHION, Context, rounds_until_near, test_accuracy
from benchmarks.learning.jobs import OWNED_CLASS, SuiteJob, jobs, with_sole_owner
from benchmarks.learning.suite import FEDAVG
from fedmq.experiments.compare import Summary, uploads
from fedmq.local.federation import Federation
from fedmq.reporting.tabulate import markdown, mean_and_std
from fedmq_aggregator.records import Entry
from fedmq_aggregator.storage.database import Database

SEEDS = range(5)
CHANGING = SKEWED_FASHION | {"rounds": 60, "changing": True}


def fedfa(context: Context) -> str:
    """`--augment auto` against `none`."""
    data = context.data_folders["data"]
    if data is None:
        return NO_DATA
    suite = jobs(data, context.out / "suite")
    chosen = {name: suite[name] for name in ("office", "har", "cifar10-small")}
    chosen["spoken-cnn"] = SuiteJob({**suite["spoken-digits"].settings, "model": "cnn"})
    chosen["tiny-clients"] = SuiteJob({"samples": 400, "clients": 100, "partition": "iid"})
    return markdown([_with_and_without(context, name, job) for name, job in chosen.items()])


def long_office(context: Context) -> str:
    """The same on Office for 150 rounds, as in docs/papers.md."""
    data = context.data_folders["data"]
    if data is None:
        return NO_DATA
    job = SuiteJob({**jobs(data, context.out / "suite")["office"].settings, "rounds": 150})
    return markdown([_with_and_without(context, "long-office", job)])


def _with_and_without(context: Context, name: str, job: SuiteJob) -> dict[str, Any]:
    plain = {**job.settings, "augment": "none"}
    none = context.runs(f"suite/{name}/no-fedfa", SEEDS[:3], plain, job.build)
    auto = context.runs(f"suite/{name}/defaults", SEEDS[:3], job.settings, job.build)
    augmented, joined = (
        sum(len(row[key]) for run in auto for row in run["rounds"])
        for key in ("augmented", "joined")
    )
    return {
        "job": name,
        "none": test_accuracy(none),
        "auto": test_accuracy(auto),
        "joins with FedFA": f"{augmented / joined:.0%}",
    }


def changing_fleet(context: Context) -> str:
    """Device cost is seconds of CPU and of transfer, until FedAvg's accuracy less one point."""
    fedavg = context.runs("fleet/fedavg", SEEDS, CHANGING | FEDAVG)
    learned = context.runs("fleet/dqn", SEEDS, CHANGING)
    always = context.runs("fleet/always", SEEDS, CHANGING | {"policy": "always"})
    # Rounds last longer when fewer join, so a chance gives more uploads than its share; try one.
    chance = sum(map(uploads, learned)) / sum(map(uploads, always))
    trial = context.runs("fleet/trial", SEEDS[:1], CHANGING | {"policy": f"random:{chance:.3f}"})
    chance *= uploads(learned[0]) / uploads(trial[0])
    rows = []
    for policy in ("dqn", "threshold", "always", f"random:{min(chance, 1):.3f}"):
        folder = f"fleet/{policy.partition(':')[0]}"
        runs = context.runs(folder, SEEDS, CHANGING | {"policy": policy})
        ledgers = [_entries(context, folder, seed) for seed in SEEDS]
        worst = mean_and_std(list(map(min, _recalls(context, folder))), 0)
        rows.append({"policy": policy, **_costs(runs, ledgers, fedavg), "worst class, %": worst})
    return markdown(rows)


def slow_owner(context: Context) -> str:
    """Whether a class is learned when its only owner is 8 times slower than the rest."""
    job = SKEWED_FASHION | {"rounds": 60, "slow": "1:8"}
    variants: dict[str, dict[str, Any]] = {
        "defaults": {},
        "always": {"policy": "always"},
        "sync": {"mode": "sync"},
        "fedavg": FEDAVG,
    }
    rows = []
    for name, values in variants.items():
        runs = context.runs(f"slow-owner/{name}", SEEDS, job | values, with_sole_owner)
        recalls = [each[OWNED_CLASS] for each in _recalls(context, f"slow-owner/{name}")]
        sent = [sum("client-0" in row["uploads"] for row in run["rounds"]) for run in runs]
        rows.append(
            {
                "variant": name,
                "recall of its class, %": mean_and_std(recalls, 1),
                "its uploads": mean_and_std(sent, 0),
                "test accuracy, %": test_accuracy(runs),
                "seconds": mean_and_std([run["seconds"] for run in runs], 0),
            }
        )
    return markdown(rows)


def _recalls(context: Context, folder: str) -> list[list[float]]:
    """For each seed's model of Skewed Fashion, the percentage of each class that it gets right."""
    test = Federation.named(context.settings(**SKEWED_FASHION)).spec.test
    assert test
    inputs, labels = test.batch(np.arange(len(test)))
    models = (fedmq.load(context.out / folder / f"seed-{seed}").model for seed in SEEDS)
    hits = (model(torch.as_tensor(inputs)).argmax(1).numpy() == labels for model in models)
    return [(100 * np.bincount(labels, right) / np.bincount(labels)).tolist() for right in hits]


def _entries(context: Context, folder: str, seed: int) -> list[Entry]:
    with Database(context.out / folder / f"seed-{seed}", read_only=True) as database:
        return [entry for entry, _ in database.entries()]


def _costs(
    runs: list[Summary], ledgers: list[list[Entry]], fedavg: list[Summary]
) -> dict[str, Any]:
    costs = []
    for run, ledger, reference in zip(runs, ledgers, fedavg, strict=True):
        rounds = rounds_until_near(run, reference)
        spent = (
            e.train_seconds + e.transfer_seconds for e in ledger if e.joined <= len(rounds or ())
        )
        costs.append(sum(spent) if rounds else math.inf)
    return {
        "device seconds to the target, by seed": ", ".join(f"{cost:.0f}" for cost in costs),
        "mean": f"{statistics.fmean(costs):.0f}",
        "pay": mean_and_std([sum(entry.pay for entry in ledger) for ledger in ledgers], 0),
        "payoff": mean_and_std([sum(entry.payoff for entry in ledger) for ledger in ledgers], 0),
        "uploads": mean_and_std([uploads(run) for run in runs], 0),
        "test accuracy, %": test_accuracy(runs),
    }
