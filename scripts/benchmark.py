"""Rebuilds the figures in docs/benchmarks.md and prints them as Markdown.

    python scripts/benchmark.py                  everything, in about eight hours of one core
    python scripts/benchmark.py cpu memory       some parts

Simulated runs that have finished under --out are not run again. The parts that involve Flower
need the `bench` extra, and those on a real broker need Mosquitto and Linux. lossy-link and
sites need root.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

from benchmarks.context import Context
from benchmarks.faults import endurance, namespaces, predictions, sites
from benchmarks.learning import choices, forecast, incentives, privacy, savings, sensors, suite
from benchmarks.living import costs, drift
from benchmarks.overhead import against_flower, edge, growth, sizes, training

from fedmq_shared.machine import keep_freed_memory

PARTS: dict[str, Callable[[Context], str]] = {
    "suite": suite.suite,
    "best-rates": suite.best_rates,
    "central": suite.central,
    "bytes": savings.bytes_to_accuracy,
    "measures": savings.measures,
    "stragglers": savings.stragglers,
    "mnist": savings.full_mnist,
    "forecast": forecast.beijing,
    "anomalies": sensors.anomalies,
    "evaluation": sensors.federated_evaluation,
    "personal": sensors.personal,
    "privacy": privacy.against_opacus,
    "epsilon": privacy.by_epsilon,
    "private-edge": privacy.on_small_clients,
    "audit": privacy.audit,
    "fedfa": choices.fedfa,
    "long-office": choices.long_office,
    "fleet": choices.fleets,
    "prices": choices.prices,
    "slow-owner": choices.slow_owner,
    "link": against_flower.slow_link,
    "counters": against_flower.counters,
    "cpu": against_flower.cpu,
    "memory": against_flower.memory,
    "scale": growth.scale,
    "cluster": growth.cluster,
    "step": training.step,
    "edge": edge.small_client,
    "mixed": edge.mixed,
    "unlike": edge.unlike,
    "sites": sites.thin_links,
    "many-devices": sites.many_devices,
    "bad-clients": incentives.bad_clients,
    "honest-clients": incentives.honest_clients,
    "cheats": incentives.cheats,
    "shapley": incentives.shapley,
    "game": incentives.game,
    "budget": incentives.budget,
    "paper": incentives.paper,
    "chaos": endurance.chaos,
    "predictions": predictions.delay,
    "kills": predictions.kills,
    "rest": costs.at_rest,
    "turned": drift.activities,
    "pumps": drift.pumps,
    "old-age": costs.old_age,
    "soak": endurance.soak,
    "lossy-link": namespaces.lossy_link,
    "table": sizes.table,
    "dashboard": sizes.dashboard,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--mnist", type=Path, help="its folder; unset, it is downloaded")
    parser.add_argument("--fashion-mnist", type=Path, help="its folder; unset, it is downloaded")
    parser.add_argument("--beijing", type=Path, help="the twelve tables that `forecast` needs")
    parser.add_argument("--data", type=Path, help="the folder of data sets that `suite` needs")
    parser.add_argument("--against", type=Path, help="another checkout, which `table` also times")
    parser.add_argument("--seeds", type=int, default=5, help="of the parts on incentives and drift")
    parser.add_argument("--job", action="append", default=[], help="run only these of `suite`")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    keep_freed_memory()
    folders = {"mnist": arguments.mnist, "fashion-mnist": arguments.fashion_mnist}
    folders |= {"beijing": arguments.beijing, "data": arguments.data, "against": arguments.against}
    context = Context(arguments.out, folders, range(arguments.seeds), arguments.job)
    for part in arguments.parts or PARTS:
        report = PARTS[part](context)
        print(f"## {part}\n\n{report}", flush=True)


if __name__ == "__main__":
    main()
