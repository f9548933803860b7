"""Replays seeded simulations, to show that a change alters no result. It uses public names only.

    python scripts/replay.py > before.json
    python scripts/replay.py --against before.json

Floating-point results differ between processors, so compare files made on one machine.
"""

import argparse
import hashlib
import json
import logging
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import fedmq

Outcome = dict[str, Any]

# Bytes feed back into costs and choices. Under these settings, the size of a message cannot.
FIXED: dict[str, Any] = {"policy": "always", "mode": "sync"}
RUNS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "paper": {"preset": "paper"},
    "slow": {"slow": "2:20", "policy": "always"},
    "hard-budget": {"budget": "9kB", "hard_budget": True, "policy": "threshold"},
    "sites": {"sites": 2},
    "shapley": {"valuation": "shapley", "policy": "random:0.5", "holdout": 0.2},
    "fixed": FIXED,
    "fixed-fedavg": {"preset": "fedavg"},
    "fixed-paper": FIXED | {"preset": "paper"},
    "fixed-bad": FIXED | {"bad": ["echo:1", "sign-flip:1"]},
    "fixed-slow": FIXED | {"slow": "2:20"},
    "fixed-sites": FIXED | {"sites": 2},
    "fixed-no-validation": FIXED | {"validation": None},
    "fixed-fedfa": FIXED | {"augment": "fedfa+", "codec": "int8"},
    "fixed-personal": FIXED | {"local_layers": ["batchnorm"], "fine_tune": 1},
    "fixed-private": FIXED | {"epsilon": 3},
}
FORECAST = "fixed-forecast"


def network(norm: nn.Module) -> nn.Module:
    stage = nn.Conv1d(2, 16, 3), norm, nn.ReLU()
    return nn.Sequential(*stage, nn.Flatten(), nn.Linear(96, 24), nn.ReLU(), nn.Linear(24, 3))


def signals(seed: int) -> TensorDataset:
    """Three classes of noisy signals with two channels."""
    centres = torch.randn(3, 2, 8, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (60 + 5 * seed,), generator=generator)
    noise = torch.randn(len(labels), 2, 8, generator=generator)
    return TensorDataset(centres[labels] + 2 * noise, labels)


def simulate(settings: dict[str, Any]) -> fedmq.Result:
    is_private = "epsilon" in settings  # DP-SGD cannot train BatchNorm
    task = fedmq.Task(lambda: network(nn.GroupNorm(4, 16) if is_private else nn.BatchNorm1d(16)))
    clients = [signals(seed) for seed in range(6)]
    data: dict[str, Any] = {"clients": clients, "validation": signals(20), "test": signals(21)}
    return fedmq.simulate(task, rounds=15, seed=0, **data | settings)


def forecast() -> fedmq.Result:
    """Only the command line reads tables."""
    table = Path(__file__).parent.parent / "tests/fixtures/v2/rooms.csv"
    flags = {"dataset": table, "label": "heat", "group": "room", "window": 12, "horizon": 3}
    with tempfile.TemporaryDirectory() as folder:
        flags |= FIXED | {"rounds": 8, "seed": 0, "out": folder}
        command = [sys.executable, "-m", "fedmq", "simulate"]
        command += [f"--{flag}={value}" for flag, value in flags.items()]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return fedmq.load(folder)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def outcome(result: fedmq.Result) -> Outcome:
    summary = result.summary
    tensors: list[Tensor] = list(result.model.state_dict().values())
    joins = [row["joined"] for row in summary["rounds"]]
    return {
        "weights": digest(b"".join(tensor.numpy().tobytes() for tensor in tensors)),
        "accuracy": summary["test_accuracy"],
        "joins": f"{sum(map(len, joins))} {digest(json.dumps(joins).encode())}",
        "pay": [round(client["paid"], 6) for client in summary["clients"]],
        "bytes": summary["bytes_up"] + summary["bytes_down"],
    }


def compare(name: str, before: Outcome, after: Outcome) -> bool:
    """Print what changed, and return whether the results are the same, bytes apart."""
    changed = [key for key in after if key != "bytes" and before[key] != after[key]]
    verdict = "DIFFERS" if changed else "same"
    print(f"{name}: {verdict} (bytes {after['bytes'] / before['bytes'] - 1:+.1%})", flush=True)
    for key in changed:
        print(f"  {key}: {before[key]} -> {after[key]}")
    return not changed


def main() -> None:
    names = [*RUNS, FORECAST]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(names)}")
    parser.add_argument("--against", type=Path, help="an earlier output to compare with")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"there is no simulation called {min(unknown)}")
    logging.getLogger("fedmq").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    outcomes = (
        (name, outcome(forecast() if name == FORECAST else simulate(RUNS[name])))
        for name in options.names or names
    )
    if not options.against:
        print(json.dumps(dict(outcomes), indent=1))
        return
    before = json.loads(options.against.read_text())
    are_same = [compare(name, before[name], after) for name, after in outcomes]
    sys.exit(0 if all(are_same) else 1)


if __name__ == "__main__":
    main()
