"""Rebuilds the tables in docs/papers.md with `fedmq compare`, and prints them as Markdown.

    python scripts/papers.py office har --data FOLDER

FOLDER holds mnist/, cifar10-jpeg.tar.gz, office-caltech10.npz and uci-har.npz, as that page
describes them. The same --out resumes.
"""

import argparse
from pathlib import Path
from typing import Any

from fedmq.experiments.compare import Comparison, run_comparison, write_results
from fedmq.experiments.variants import Variant
from fedmq_shared.machine import keep_freed_memory

Values = dict[str, Any]

_UNPAID: Values = {"valuation": "off"}  # where everyone joins anyway, it would only take time
_METHODS: dict[str, Values] = {
    "fedavg": {"preset": "fedavg"},
    "paper": {"preset": "paper"},
    "frugal": {"preset": "frugal"},
    "defaults": {},
}

_FRUGAL: Values = {"preset": "frugal", "augment": "none"}
_LESS_THRIFTY: Values = _FRUGAL | {"mode": "sync", "density_up": 0.3, "density_down": 0.45}

_FOR_CIFAR: Values = {"learning_rate": 0.04, "final_rate": 0.02, "server_momentum": 0.8}
_CIFAR_METHODS: dict[str, Values] = {
    "fedavg": _FOR_CIFAR | {"preset": "fedavg"} | _UNPAID,
    "paper": {"preset": "paper"},
    "frugal": _FRUGAL,
    "with-fedfa": {"preset": "frugal"},
    "tuned": _FOR_CIFAR | _LESS_THRIFTY | {"participation": 0.77},
    "defaults": {},
}

_FOR_HAR: Values = {"learning_rate": 0.08, "final_rate": 0.1}
_HAR_METHODS: dict[str, Values] = {
    "fedavg": {"preset": "fedavg"} | _UNPAID,
    "frugal": _FRUGAL,
    "with-fedfa": {"preset": "frugal"},
    "fedavg-tuned": _FOR_HAR | {"preset": "fedavg"} | _UNPAID,
    "tuned": _FOR_HAR
    | _LESS_THRIFTY
    | {"participation": 0.7, "seldom_rate": 0.9, "seldom_bonus": 6, "logit_offset": False},
}


def _comparison(seeds: int, settings: Values, variants: dict[str, Values]) -> Comparison:
    listed = [Variant(name=name, settings=values) for name, values in variants.items()]
    return Comparison(seeds=list(range(seeds)), settings=settings, variants=listed)


def _augmented(*kinds: str) -> dict[str, Values]:
    return {kind.replace("+", "-plus"): {"augment": kind} for kind in kinds}


def tables(data: Path) -> dict[str, Comparison]:
    skewed = {"clients": 10, "partition": "dirichlet:0.5", "rounds": 100}
    mnist = skewed | {"dataset": "mnist", "data_dir": data, "image_augment": "shift"}
    cifar = skewed | {
        "dataset": "cifar10",
        "data_dir": data,
        "model": "compact-mirror",
        "image_augment": "flip-shift",
        "weight_decay": 5e-4,
        "local_steps": 90,
    }
    office = {
        "dataset": str(data / "office-caltech10.npz"),
        "partition": "group",
        "samples": 384,
        "rounds": 150,
        "preset": "fedavg",
    } | _UNPAID
    har = {
        "dataset": str(data / "uci-har.npz"),
        "partition": "group",
        "test_groups": "2,4,9,10,12,13,18,20,24",
        "model": "compact",
        "rounds": 40,
    }
    both = _augmented("none", "fedfa+")
    return {
        "mnist": _comparison(3, mnist, _METHODS),
        "cifar10": _comparison(1, cifar, _CIFAR_METHODS),
        "office": _comparison(5, office, both | _augmented("fedfa", "fedfa-k1", "align")),
        "office-unseen": _comparison(5, office | {"test_groups": "webcam"}, both),
        "office-crowd": _comparison(5, office | {"clients": 100}, both | _augmented("fedfa")),
        "har": _comparison(5, har, _HAR_METHODS),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(tables(Path())))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/papers"))
    parser.add_argument("--variant", help="run only this row")
    parser.add_argument("--seeds", type=int, help="run only so many seeds")
    arguments = parser.parse_args()
    known = tables(arguments.data)
    if unknown := set(arguments.tables) - known.keys():
        parser.error(f"there is no table {min(unknown)!r}")
    keep_freed_memory()
    for name in arguments.tables or known:
        whole, folder = known[name], arguments.out / name
        variants = [each for each in whole.variants if arguments.variant in (None, each.name)]
        if not variants:
            parser.error(f"the table {name} has no row {arguments.variant!r}")
        seeds = whole.seeds[: arguments.seeds]
        chosen = Comparison(seeds=seeds, settings=whole.settings, variants=variants)
        table = write_results(run_comparison(chosen, folder), folder)
        print(f"## {name}\n\n{table}", flush=True)


if __name__ == "__main__":
    main()
