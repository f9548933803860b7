"""The defaults against FedAvg and against central training, on every job of the suite."""

import math
import statistics
from collections.abc import Callable, Mapping

from benchmarks.context import NO_DATA, Context, megabytes_until_near
from benchmarks.learning.central import central_summary
from benchmarks.learning.jobs import SuiteJob, jobs
from fedmq.experiments.compare import Summary, compute_seconds, total_bytes
from fedmq.reporting.tabulate import markdown, mean_and_std

SEEDS = range(3)
FEDAVG = {"preset": "fedavg", "valuation": "off"}  # everyone joins, so pay would only take time
OTHER_RATES = 1 / 3, 10 / 3  # of FedAvg, as multiples of its usual one
CENTRAL_RATES = 0.001, 0.003, 0.01

Runs = list[Summary]
RunsByRate = Callable[[Context, str, SuiteJob], dict[float, Runs]]


def suite(context: Context) -> str:
    """Scores are in points: accuracy, or for rare events balanced accuracy, or 100 R²."""
    rows, leads = [], []
    for name, job in _chosen(context).items():
        ours = context.runs(f"suite/{name}/defaults", SEEDS, job.settings, job.build)
        fedavg = context.runs(f"suite/{name}/fedavg", SEEDS, {**job.settings, **FEDAVG}, job.build)
        scores = {
            "job": name + " (set aside)" * job.is_set_aside,
            "FedAvg": _score(job, fedavg),
            "defaults": _score(job, ours),
            "lead ± standard error": _lead(job, ours, fedavg),
        }
        rows.append(scores | _savings(ours, fedavg))
        if not job.is_made_up:
            leads += _leads(job, ours, fedavg)
    if not rows:
        return NO_DATA
    mean = (
        f"\nOn real data, the mean lead is {statistics.fmean(leads):+.2f} points.\n"
        if leads
        else ""
    )
    return markdown(rows) + mean


def best_rates(context: Context) -> str:
    """The same jobs, against FedAvg at its best of three rates."""
    return _against_best_rate(context, "FedAvg", _fedavg_by_rate)


def central(context: Context) -> str:
    """The same jobs, against central training at its best of three rates."""
    return _against_best_rate(context, "central", _central_by_rate)


def _against_best_rate(context: Context, baseline: str, by_rate: RunsByRate) -> str:
    rows = []
    for name, job in _chosen(context).items():
        ours = context.runs(f"suite/{name}/defaults", SEEDS, job.settings, job.build)
        theirs = by_rate(context, name, job)
        rate = _best_rate(theirs)
        rows.append(
            {
                "job": name,
                baseline: f"{_score(job, theirs[rate])} at {rate}",
                "defaults": _score(job, ours),
                "lead ± standard error": _lead(job, ours, theirs[rate]),
            }
        )
    return markdown(rows) if rows else NO_DATA


def _chosen(context: Context) -> dict[str, SuiteJob]:
    data = context.data_folders["data"]
    every = jobs(data, context.out / "suite") if data else {}
    return {name: job for name, job in every.items() if name in (context.jobs or every)}


def _fedavg_by_rate(context: Context, name: str, job: SuiteJob) -> dict[float, Runs]:
    values = {**job.settings, **FEDAVG}
    usual = context.settings(**values).learning_rate
    runs = {usual: context.runs(f"suite/{name}/fedavg", SEEDS, values, job.build)}
    for rate in (float(f"{usual * factor:.2g}") for factor in OTHER_RATES):
        at_rate = values | {"learning_rate": rate}
        runs[rate] = context.runs(f"suite/{name}/fedavg-{rate}", SEEDS, at_rate, job.build)
    return runs


def _central_by_rate(context: Context, name: str, job: SuiteJob) -> dict[float, Runs]:
    def run(rate: float, seed: int) -> Summary:
        out = context.out / f"suite/{name}/central-{rate}/seed-{seed}"
        return central_summary(
            context.settings(**job.settings, seed=seed, out=out), job.build, rate
        )

    return {rate: [run(rate, seed) for seed in SEEDS] for rate in CENTRAL_RATES}


def _best_rate(runs: Mapping[float, Runs]) -> float:
    """By the last validation score, over all seeds. A run that diverged may have none."""

    def validated(rate: float) -> float:
        last = (run["rounds"][-1]["accuracy"] for run in runs[rate])
        return sum(-math.inf if score is None or math.isnan(score) else score for score in last)

    return max(runs, key=validated)


def _score(job: SuiteJob, runs: Runs) -> str:
    return mean_and_std([100 * run[job.score] for run in runs], 1)


def _leads(job: SuiteJob, ours: Runs, theirs: Runs) -> list[float]:
    return [100 * (a[job.score] - b[job.score]) for a, b in zip(ours, theirs, strict=True)]


def _lead(job: SuiteJob, ours: Runs, theirs: Runs) -> str:
    leads = _leads(job, ours, theirs)
    return f"{statistics.fmean(leads):+.1f} ± {statistics.stdev(leads) / math.sqrt(len(leads)):.1f}"


def _savings(ours: Runs, theirs: Runs) -> dict[str, str]:
    savings = [
        megabytes_until_near(fedavg, fedavg) / megabytes_until_near(run, fedavg)
        for run, fedavg in zip(ours, theirs, strict=True)
    ]
    return {
        "parameters": f"{ours[0]['model_bytes'] // 4:,}",
        "times fewer bytes to the target, by seed": ", ".join(
            f"{saving:.0f}" if 0 < saving < math.inf else "never" for saving in savings
        ),
        "in all": f"{sum(map(total_bytes, theirs)) / sum(map(total_bytes, ours)):.0f}",
        "compute": f"{sum(map(compute_seconds, ours)) / sum(map(compute_seconds, theirs)):.0%}",
    }
