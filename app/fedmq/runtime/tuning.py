"""Changes budgets and control settings while a run goes on, through a file in its folder."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedmq_aggregator.server.admission import budget_fault
from fedmq_aggregator.storage.database import Database
from fedmq_shared.config.loading import read_toml, resolve, revised, write_toml
from fedmq_shared.config.settings import TUNABLE, Settings
from fedmq_shared.errors import InputError
from fedmq_shared.model_files import SETTINGS_FILE

log = logging.getLogger("fedmq")

FILE = "tuning.toml"


def retuned(settings: Settings, changes: Mapping[str, Any], clients: int) -> Settings:
    """Apply `changes`, with a warning if a run with this many clients cannot meet them."""
    if fixed := changes.keys() - TUNABLE:
        raise InputError(
            f"{min(fixed)!r:.80} cannot change during a run. These can: {', '.join(TUNABLE)}."
        )
    tuned = revised(settings, **changes)
    if "budget" in changes and (fault := budget_fault(tuned, clients)):
        log.warning("%s The run keeps as near to it as it can.", fault)
    return tuned


def request(folder: Path, changes: Mapping[str, Any]) -> None:
    """Check the changes against the run in `folder`, and leave them for its aggregator."""
    with Database(folder, read_only=True) as database:
        clients = len(database.state().clients)
    file = folder / FILE
    changes = (_read_changes(file) if file.exists() else {}) | dict(changes)
    tuned = retuned(resolve({}, folder / SETTINGS_FILE), changes, clients)
    values = {key: getattr(tuned, key) for key in changes}
    write_toml(file, {key: "none" if value is None else value for key, value in values.items()})


def _read_changes(file: Path) -> dict[str, Any]:
    changes = read_toml(file)
    # The first release stored a budget as it was typed, and read `200kb` as kilobytes.
    if isinstance(budget := changes.get("budget"), str) and budget.rstrip().endswith("b"):
        changes["budget"] = budget.upper()
    return changes


class TuningWatcher:
    """Applies the changes that `fedmq tune` leaves in a run's folder."""

    def __init__(self, folder: Path, retune: Callable[[Mapping[str, Any]], None]) -> None:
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
            self._retune(changes)
        except InputError as error:
            log.warning("Ignored %s: %s", self._file, error)
        else:
            log.info("Tuned by %s: %s", self._file, changes)
