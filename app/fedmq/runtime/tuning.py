"""Changes budgets and control settings while a run goes on, through a file in its folder."""

import logging
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedmq_aggregator.records import Change
from fedmq_aggregator.server.admission import budget_fault
from fedmq_aggregator.storage.database import Database
from fedmq_shared.config import removed, stored
from fedmq_shared.config.loading import resolve, revised
from fedmq_shared.config.settings import TUNABLE, Settings
from fedmq_shared.config.stored import as_text
from fedmq_shared.config.toml_files import read_toml, write_toml
from fedmq_shared.errors import InputError

log = logging.getLogger("fedmq")

FILE = "tuning.toml"
ALPHA_REQUEST = "alpha_request"  # an id, since the whole file is applied after each change to it


def retuned(settings: Settings, changes: Mapping[str, Any], clients: int) -> Settings:
    """Apply `changes`, with a warning if a run with this many clients cannot meet them."""
    removed.refuse(changes)
    if fixed := changes.keys() - TUNABLE:
        raise InputError(
            f"{min(fixed)!r:.80} cannot change during a run. These can: {', '.join(TUNABLE)}."
        )
    tuned = revised(settings, **changes)
    if "budget" in changes and (fault := budget_fault(tuned, clients)):
        log.warning("%s The run keeps as near to it as it can.", fault)
    return tuned


def changes_of(before: Settings, after: Settings, source: str) -> list[Change]:
    """The tuned settings, as the run's changes list them."""
    old, new = ({key: getattr(each, key) for key in TUNABLE} for each in (before, after))
    flags = {key: f"--{key.replace('_', '-')}" for key in TUNABLE if old[key] != new[key]}
    return [Change(flag, old[key], new[key], f"{source} set {flag}") for key, flag in flags.items()]


def request(folder: Path, changes: Mapping[str, Any]) -> None:
    """Check the changes against the run in `folder`, and leave them for its aggregator."""
    with Database(folder, read_only=True) as database:
        clients = len(database.state().clients)
    file = folder / FILE
    begun, earlier = resolve({}, folder / stored.FILE), _read_changes(file) if file.exists() else {}
    alpha_request = earlier.pop(ALPHA_REQUEST, "")
    if "alpha" in changes:
        alpha_request = secrets.token_hex(8)
    changes = earlier | dict(changes)
    tuned = retuned(begun, changes, clients)
    values = {key: getattr(tuned, key) for key in changes}
    if alpha_request:
        values[ALPHA_REQUEST] = alpha_request
    write_toml(file, {key: "none" if value is None else value for key, value in values.items()})


def drop_overruled(folder: Path, settings: Settings) -> None:
    """On a resume, drop the tuning of each setting that is given another value than before.

    A flag that only repeats the first command, as a restarted service does, undoes no tuning.
    """
    file = folder / FILE
    if not (file.exists() and stored.holds_run(folder)):
        return
    try:
        changes = _read_changes(file)
    except InputError:
        return  # the watcher says so
    begun = stored.read_settings(folder / stored.FILE)
    kept = dict(changes)
    for key in changes.keys() & settings.chosen.keys():
        flag, value = key.replace("_", "-"), settings.chosen[key]
        was_set = key in begun.chosen or value != Settings.model_fields[key].default
        if not was_set or value != begun.values.get(key):
            del kept[key]
            log.warning("%s is now %s, no longer %s as tuned.", flag, as_text(value), changes[key])
        elif as_text(value) != as_text(changes[key]):
            log.warning(
                "%s stays %s, as tuned. To go back: fedmq tune %s --%s %s",
                *(flag, changes[key], folder, flag, as_text(value)),
            )
    write_toml(file, kept)


def _read_changes(file: Path) -> dict[str, Any]:
    changes, notice = removed.without(read_toml(file), file)
    if notice:
        log.warning("%s", notice)
    # Format 1 stored a budget as it was typed, and read `200kb` as kilobytes.
    if isinstance(budget := changes.get("budget"), str) and budget.rstrip().endswith("b"):
        changes["budget"] = budget.upper()
    return changes


class TuningWatcher:
    """Applies the changes that `fedmq tune` leaves in a run's folder."""

    def __init__(self, folder: Path, retune: Callable[[Mapping[str, Any], str, str], None]) -> None:
        self._retune = retune
        self._file = folder / FILE
        self._seen: tuple[int, int] | None = None
        self.check()

    def check(self) -> None:
        """Apply the file if it has changed. Call this between rounds."""
        if not self._file.exists():
            return
        status = self._file.stat()
        if self._seen == (status.st_mtime_ns, status.st_ino):
            return
        self._seen = status.st_mtime_ns, status.st_ino
        try:
            changes = _read_changes(self._file)
            alpha_request = str(changes.pop(ALPHA_REQUEST, ""))
            self._retune(changes, "fedmq tune", alpha_request)
        except InputError as error:
            log.warning("Ignored %s: %s", self._file, error)
        else:
            if changes:
                log.info("Tuned by %s: %s", self._file, changes)
