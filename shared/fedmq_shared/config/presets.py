"""Sets of defaults: the named presets, and those that follow from other settings."""

from collections.abc import Mapping
from typing import Any

FRUGAL: dict[str, object] = {
    "quorum": 0.75,
    "optimizer": "sgd",
    "server_momentum": 0.0,
    "low_rank": False,
    "logit_offset": True,
    "augment": "fedfa",
    "count_cap": 4.0,
    "participation": 0.42,
    "keep_best": False,
    "holdout": 0.0,
}
"""Fewer joins and shorter rounds. Runs of format 1 had these as their defaults."""

_PLAIN: dict[str, object] = {
    "mode": "sync",
    "optimizer": "sgd",
    "codec": "dense",
    "augment": "none",
    "screening": False,
    "count_cap": 1e9,  # every count is believed
    "logit_offset": False,
    "weight_average": 0.0,
    "server_momentum": 0.0,
    "participation": 0.42,
    "keep_best": False,
    "holdout": 0.0,
}
PRIVATE: dict[str, Any] = {
    "model": "scatternet",
    "batch_size": 200,
    "local_epochs": 0.5,
    "optimizer": "sgd",
    "learning_rate": 1.0,
    "final_rate": 1.0,
    "momentum": 0.0,
    "server_momentum": 0.5,  # chosen by the loss, it would be none: one noisy step seldom pays
    "augment": "none",
    "low_rank": False,  # noise has no main components
}
"""The defaults of a run with a privacy budget."""

IMPLY_SGD = {"learning_rate", "momentum"}
"""Whoever sets one of these, and names no optimizer, has tuned it for SGD."""

HAND_TUNED: dict[str, Any] = {"final_rate": 0.3}
"""The schedule that goes with a rate for SGD or Adam, whether a user's or a preset's."""

ADAM: dict[str, Any] = {"learning_rate": 0.003, "momentum": 0.9}
PRIVATE_MUON: dict[str, Any] = {"learning_rate": 0.03, "momentum": 0.9}
FORECAST: dict[str, Any] = {"learning_rate": 0.01}  # squared error is steeper than cross-entropy
ANOMALY_WORK: dict[str, Any] = {"local_epochs": 30.0, "local_steps": 30}
"""The same steps on every device, since an epoch of a short log is a single step."""

_FEDAVG = _PLAIN | {"policy": "always"}
_PLAIN_SGD = _FEDAVG | {"learning_rate": 0.1, "final_rate": 1.0, "momentum": 0.0}

PRESETS: dict[str, dict[str, object]] = {
    "fedavg": _FEDAVG,
    "fedprox": _FEDAVG | {"proximal": 0.01},
    "scaffold": _PLAIN_SGD | {"aggregate": "scaffold"},
    "fedbuff": _PLAIN_SGD | {"aggregate": "fedbuff", "mode": "buffered"},
    "fedadam": _PLAIN_SGD | {"aggregate": "fedadam"},
    "paper": _PLAIN
    | {
        "valuation": "accuracy",
        "units": "raw",
        "beta_rule": "lower",
        "participation": 0.0,
        "learning_rate": 0.01,
        "final_rate": 1.0,
    },
    "frugal": FRUGAL,
}


def preset_of(values: Mapping[str, Any]) -> dict[str, object]:
    """The preset that these values name. Its rate and momentum suit only SGD."""
    preset = PRESETS.get(str(values.get("preset")), {})
    is_sgd = values.get("optimizer") not in ("adam", "muon")
    return {key: value for key, value in preset.items() if is_sgd or key not in IMPLY_SGD}


def implied_by(values: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that follow from a privacy budget, the task, the optimizer and named layers."""
    is_anomaly = values.get("task") == "anomaly"
    implied: dict[str, Any] = {"augment": "fedfa"} if values.get("augment_layers") else {}
    if values.get("epsilon") is not None:
        implied |= PRIVATE
    elif is_anomaly and not ANOMALY_WORK.keys() & values.keys():
        implied |= ANOMALY_WORK
    elif values.get("horizon") is not None:
        implied |= FORECAST
    if is_anomaly:
        implied["model"] = "autoencoder"
    if IMPLY_SGD & values.keys():
        implied["optimizer"] = "sgd"
    if values.get("optimizer") == "adam":
        implied |= ADAM
    elif values.get("optimizer") == "muon" and values.get("epsilon") is not None:
        implied |= PRIVATE_MUON
    is_hand_tuned = (implied | dict(values)).get("optimizer") in ("sgd", "adam")
    return HAND_TUNED | implied if is_hand_tuned else implied
