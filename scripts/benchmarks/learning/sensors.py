"""Jobs on sensor data: anomalies, no data at the aggregator, and personal models."""

import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.context import NO_DATA, Context
from benchmarks.learning.forecast import ONE_MACHINE
from fedmq.local.federation import Federation
from fedmq.models.saved import load_model
from fedmq.reporting.tabulate import markdown, mean_and_std
from fedmq_client.own_model.learner import hold_out
from fedmq_shared.config.settings import DEFAULT_HOLDOUT, Settings
from fedmq_shared.torch.datasets import read_batch

SEEDS = range(3)


def anomalies(context: Context) -> str:
    if (data := context.data_folders["data"]) is None:
        return NO_DATA
    files: dict[str, dict[str, object]] = {
        "single-hop-motes": {"group": "mote_id", "label": "label"},
        "skab-valve1-0": {"label": "anomaly", "clients": 4, "partition": "iid", "features": _SKAB},
    }
    rows = []
    for name, own in files.items():
        job = {"dataset": str(data / f"csv/{name}.csv"), "task": "anomaly", "window": 16, **own}
        row = {"data": name}
        for side, settings in (("federated", job), ("central", job | ONE_MACHINE)):
            runs = context.runs(f"anomalies/{name}/{side}", SEEDS, settings)
            row[f"ROC AUC, {side}"] = mean_and_std([run["test_accuracy"] for run in runs], 3)
        rows.append(row)
    return markdown(rows)


# Its sensors. The column `changepoint` is a second label.
_SKAB = (
    "Accelerometer1RMS,Accelerometer2RMS,Current,Pressure,Temperature,"
    "Thermocouple,Voltage,Volume Flow RateRMS"
)


def _without_data(settings: Settings) -> Federation:
    federation = Federation.named(settings)
    return replace(federation, bare_spec=replace(federation.bare_spec, validation=None, test=None))


def federated_evaluation(context: Context) -> str:
    """What the devices report, against the saved model on their held-out data, pooled here."""
    if (data := context.data_folders["data"]) is None:
        return NO_DATA
    job = {
        "dataset": str(data / "uci-har.npz"),
        "partition": "group",
        "model": "compact",
        "rounds": 15,
    }
    rows = []
    for seed, run in enumerate(context.runs("evaluation", SEEDS, job, _without_data)):
        federation = Federation.named(context.settings(**job, seed=seed))
        pooled = _pooled_accuracy(federation, context.out / f"evaluation/seed-{seed}")
        figures = (
            run["rounds"][-1]["accuracy"],
            run["device_accuracy"],
            pooled,
            run["worst_accuracy"],
        )
        headings = "last round, %", "final model, %", "pooled, %", "worst device, %"
        shown = {
            heading: f"{100 * value:.1f}" for heading, value in zip(headings, figures, strict=True)
        }
        rows.append({"seed": seed} | shown | {"which": run["worst_device"]})
    return markdown(rows)


def _pooled_accuracy(federation: Federation, folder: Path) -> float:
    model, right = load_model(folder, None), []
    for shard in federation.shards:
        if held := hold_out(shard, DEFAULT_HOLDOUT)[1]:
            inputs, labels = read_batch(held, np.arange(len(held)))
            right += (model(inputs).argmax(1) == labels).tolist()
    return statistics.fmean(right)


def personal(context: Context) -> str:
    """The mean over devices, each on its own held-out data."""
    if (data := context.data_folders["data"]) is None:
        return NO_DATA
    jobs: dict[str, dict[str, object]] = {
        "spoken-digits": {"model": "mlp"},
        "uci-har": {"model": "compact", "rounds": 15},
    }
    rows = []
    for name, own in jobs.items():
        job = {"dataset": str(data / f"{name}.npz"), "partition": "group", "fine_tune": 3, **own}
        runs, row = context.runs(f"personal/{name}", SEEDS, job), {"data": name}
        for heading, key in (("personal", "personal"), ("global", "local"), ("alone", "alone")):
            means = [statistics.fmean(c[f"{key}_accuracy"] for c in run["clients"]) for run in runs]
            row[f"{heading}, %"] = mean_and_std([100 * mean for mean in means])
        rows.append(row)
    return markdown(rows)
