"""What a device has spent of its privacy, and its owner's budget, kept alike in several folders.

Both are tables whose rows have random ids, and whose numbers only grow. Copies are merged by taking
each row's largest numbers, so none is lost or counted twice, in whatever order the copies meet.
"""

import math
import secrets
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from filelock import FileLock, Timeout

from fedmq_client.interfaces import PrivateSteps
from fedmq_client.state_store import RECEIPTS_FILE, StateStore
from fedmq_shared.errors import InputError
from fedmq_shared.protocol.binary import digest_of
from fedmq_shared.protocol.messages import PrivacyBudget
from fedmq_shared.tensors.packing import Tensors, raw_bytes
from fedmq_shared.user_state import device_folder, state_folder

FILE = "privacy.safetensors"
LOCK_SECONDS = 1.0  # enough for another process that only reads the account as it starts

_Table = dict[int, tuple[float, ...]]
_LIFTED = (math.inf, math.inf)
_UNKNOWN = (0.0, 0.0)


class PrivacyStore:
    """A privacy account's files. With no folder, it lasts as long as this object."""

    def __init__(
        self, folders: Sequence[Path] = (), *, older: Sequence[Path] = (), lock: Path | None = None
    ) -> None:
        """The accounts in the `older` folders are moved into the others."""
        self.epsilon: float | None = None
        """What the history comes to, if that has been worked out."""
        self._folders, self._older = folders, older
        self._lock = FileLock(lock, LOCK_SECONDS, thread_local=False) if lock else None
        self._history: _Table = {}
        self._budgets: _Table = {}
        self._own_rows: dict[tuple[float, float], int] = {}  # no other process adds to these

    @classmethod
    def of_device(cls, name: str, out: Path | None) -> Self:
        """The one account of a device's name, with a copy in its `out` in case the home is new."""
        home = device_folder(name)
        folders = [home, out] if out else [home]
        by_federation = (file.parent for file in state_folder().glob(f"*/{name}/{FILE}"))
        older = [each for each in by_federation if each.resolve() not in map(Path.resolve, folders)]
        return cls(folders, older=older, lock=home / "privacy.lock")

    @property
    def exists(self) -> bool:
        return any((folder / FILE).exists() for folder in (*self._folders, *self._older))

    @property
    def history(self) -> list[PrivateSteps]:
        totals: Counter[tuple[float, float]] = Counter()
        for noise, rate, steps in self._history.values():
            totals[noise, rate] += int(steps)
        return [PrivateSteps(noise, rate, steps) for (noise, rate), steps in totals.items()]

    @property
    def budget(self) -> PrivacyBudget | None:
        """The owner's budget; of two that copies were given apart, the stricter."""
        held = [budget for budget in self._budgets.values() if budget not in (_LIFTED, _UNKNOWN)]
        return PrivacyBudget(*map(min, zip(*held, strict=True))) if held else None

    @property
    def is_budget_unknown(self) -> bool:
        """Whether it took over an account that stored no budget, since the owner last set one."""
        return _UNKNOWN in self._budgets.values()

    def read(self) -> None:
        """Take in every copy that has ids. It needs no lock, and changes no file."""
        for folder in (*self._folders, *self._older):
            arrays = StateStore(folder).load("privacy", vital=True)
            if "history_ids" in arrays:
                self._merge(arrays)

    def claim(self) -> None:
        """Keep other processes out until `close`, and make all copies alike."""
        if self._lock and not self._lock.is_locked:
            try:
                self._lock.acquire()
            except Timeout:
                raise InputError(
                    "Another process of this name is spending its privacy budget. Stop it, or "
                    "give each device its own --name."
                ) from None
        for folder in (*self._folders, *self._older):
            _give_ids(folder)
        self.read()
        if self._history or self._budgets:
            self._save()
        for folder in self._older:
            (folder / FILE).unlink(missing_ok=True)

    def close(self) -> None:
        if self._lock:
            self._lock.release()

    def add(self, plan: PrivateSteps, epsilon: float) -> None:
        """Record a round, with which the whole history comes to `epsilon`."""
        noise, rate, steps = plan
        row = self._own_rows.setdefault((noise, rate), _new_id())
        before = self._history[row][2] if row in self._history else 0
        self._history[row] = noise, rate, before + steps
        self.epsilon = epsilon
        self._save()

    def set_budget(self, budget: PrivacyBudget | None) -> None:
        """Replace every budget that this account knows of."""
        if budget == self.budget and not self.is_budget_unknown:
            return
        self._budgets = dict.fromkeys(self._budgets, _LIFTED)
        if budget:
            self._budgets[_new_id()] = tuple(budget)
        self._save()

    def _merge(self, arrays: Tensors) -> None:
        theirs = _table(arrays, "history")
        merged = _merged(self._history, theirs)
        if merged != self._history:
            is_whole = merged == theirs and "epsilon" in arrays
            self.epsilon = arrays["epsilon"].item() if is_whole else None
        self._history = merged
        self._budgets = _merged(self._budgets, _table(arrays, "budgets"))

    def _save(self) -> None:
        arrays = _arrays(self._history, "history", 3) | _arrays(self._budgets, "budgets", 2)
        if self.epsilon is not None:
            arrays["epsilon"] = np.array(self.epsilon)
        for folder in self._folders:
            StateStore(folder).save("privacy", arrays)


def _give_ids(folder: Path) -> None:
    """Rewrite an account that has no ids, before it is merged, so that a crash cannot double it.

    Two such accounts can hold the same numbers. Only their receipts show that one is a copy.
    """
    arrays = StateStore(folder).load("privacy", vital=True)
    if not arrays or "history_ids" in arrays:
        return
    file, history = folder / RECEIPTS_FILE, arrays["history"]
    receipts = file.read_bytes() if file.is_file() else b""
    first = int.from_bytes(digest_of(receipts, raw_bytes(history))[:7]) if receipts else _new_id()
    arrays["history_ids"] = first + np.arange(len(history), dtype=np.int64)
    StateStore(folder).save("privacy", arrays | _arrays({first: _UNKNOWN}, "budgets", 2))


def _new_id() -> int:
    return secrets.randbits(62)


def _merged(ours: _Table, theirs: _Table) -> _Table:
    return ours | {key: max(row, ours.get(key, row)) for key, row in theirs.items()}


def _table(arrays: Tensors, name: str) -> _Table:
    return dict(zip(arrays[f"{name}_ids"].tolist(), map(tuple, arrays[name].tolist()), strict=True))


def _arrays(table: _Table, name: str, columns: int) -> Tensors:
    rows = np.array(list(table.values()), np.float64).reshape(-1, columns)
    return {name: rows, f"{name}_ids": np.array(list(table), np.int64)}
