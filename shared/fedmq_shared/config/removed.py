"""Settings that became constants. Stored files may hold them, and users are told of the rest."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedmq_shared.errors import InputError

HELD_AT: dict[str, float] = {
    "beta_step": 0.15,
    "give_way": 0.5,
    "gamma_step": 0.2,
    "accuracy_window": 5,
    "accuracy_drop": 0.005,
    "bonus_step": 0.12,
    "max_weight": 3.0,
}
"""The value that the reward controller now keeps for each."""

_FOR_ZERO = {"give_way": "--beta-rule lower", "bonus_step": "--participation 0"}


def refuse(values: Mapping[str, Any], file: Path | None = None) -> None:
    """Refuse a user's flags, keywords or file if they hold a removed setting."""
    keys = [key for key in HELD_AT if key in values]
    if not keys:
        return
    where = f" (settings file: {file})" if file else ""
    fixed = ", ".join(f"{_flag(key)} at {HELD_AT[key]:g}" for key in keys)
    instead = "".join(
        f" For {_flag(key)} 0, use {_FOR_ZERO[key]}." for key in keys if key in _FOR_ZERO
    )
    raise InputError(
        f"A setting is gone{where}: fedmq now holds {fixed}. "
        f"Remove {'it' if len(keys) == 1 else 'them'}.{instead}"
    )


def without(stored: Mapping[str, Any], file: Path) -> tuple[dict[str, Any], str | None]:
    """Stored values without the removed ones, and a notice if that changes the run."""
    values = {key: value for key, value in stored.items() if key not in HELD_AT}
    now = dict(HELD_AT)
    if stored.get("beta_rule") == "lower":
        now["give_way"] = 0.0
    if stored.get("bonus_step") == 0:
        now["bonus_step"] = 0.0
        values["participation"] = 0.0
    lost = [
        f"{_flag(key)} was {stored[key]}, and is now {now[key]:g}"
        for key in HELD_AT
        if stored.get(key, now[key]) != now[key]
    ]
    return values, f"{file} has settings that are gone: {'; '.join(lost)}." if lost else None


def _flag(key: str) -> str:
    return key.replace("_", "-")
