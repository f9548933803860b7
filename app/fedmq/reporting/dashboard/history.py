"""A run as its pages show it. Each refresh reads only the rounds that have closed since."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

import msgspec

from fedmq.reporting import scores
from fedmq.reporting.dashboard import choices
from fedmq.reporting.dashboard.devices import Cell, Device, round_cells
from fedmq_aggregator.records import Change, Entry, by_number, simulated_run_id
from fedmq_aggregator.state import ClientRecord, ServerState
from fedmq_aggregator.storage import database, summary
from fedmq_aggregator.storage.database import Database
from fedmq_aggregator.storage.display_names import DisplayNames, load_display_names
from fedmq_aggregator.storage.drift_log import DriftLog, read_drift_log
from fedmq_aggregator.storage.noise import is_noise_seeded
from fedmq_aggregator.storage.presence import NO_BROKER, STOPPED, Presence, read_presence
from fedmq_shared.config.stored import RESUME
from fedmq_shared.config.toml_files import read_toml
from fedmq_shared.errors import InputError
from fedmq_shared.model_files import SETTINGS_FILE

WEIGHTS = ("alpha", "beta", "gamma")
ROUND_KEYS = ("round", "seconds", "accuracy", "bytes", "budget", *WEIGHTS)
MAX_ENDLESS_ROUNDS = 10_000  # that are kept of a run with no end

_OPTIONAL_KEYS = ("joules", "device_baseline_accuracy", "device_label_variance")


class History:
    """The rounds and devices of the run in a folder, which may be running, or not there yet."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._reset()

    def _reset(self) -> None:
        self.id = ""
        self.rounds: list[dict[str, Any]] = []
        self.server_state = ServerState()
        self.presence = Presence(STOPPED)
        self.settings: dict[str, Any] = {}
        self.versions: dict[str, str] = {}
        self.drift = DriftLog()
        self._scores: dict[str, Any] = {}
        self._bytes_outside_rounds = 0
        self._totals: Counter[str] = Counter()
        self._changes: dict[int, list[Change]] = defaultdict(list)
        self._changes_read = 0
        self._last_drift: dict[str, str] = {}
        self._names = DisplayNames()
        self._epsilon_key = "epsilon"
        self._devices: dict[str, Device] = {}
        self._sites: dict[str, History] = {}

    def refresh(self) -> None:
        # Presence first: once it is gone, the database has the final scores.
        presence = read_presence(self.folder)
        try:
            self._read_database()
        except Exception:
            self._reset()  # or the next refresh would add half-read rounds again
            raise
        if self.id:
            self.presence = presence or Presence(STOPPED)
            for file in self.folder.glob(f"sites/*/{database.FILE}"):
                self._sites.setdefault(file.parent.name, History(file.parent)).refresh()

    @property
    def is_live(self) -> bool:
        return self.presence.activity != STOPPED

    @property
    def state(self) -> str:
        """The aggregator's own word for what it does, or "empty", "finishing" or "finished"."""
        done, activity = self.server_state, self.presence.activity
        is_complete = not self._is_endless and done.round >= (self.planned_rounds or 0)
        if activity == NO_BROKER and self.clock == "real":
            return activity
        if self.rounds and (is_complete or done.stopped_early):
            return "finishing" if self.is_live else "finished"
        if activity == "learning" and not self._is_endless:
            return "running"
        return {NO_BROKER: "gathering"}.get(activity, activity) if self.id else "empty"

    @property
    def planned_rounds(self) -> int | None:
        rounds = self.settings.get("rounds")
        return rounds if isinstance(rounds, int) else None

    @property
    def _is_endless(self) -> bool:
        return self.settings.get("rounds") == "none"

    @property
    def clock(self) -> Literal["simulated", "real"]:
        is_simulated = self.id == simulated_run_id(self.settings.get("seed", 0)).hex()
        return "simulated" if is_simulated else "real"

    # What the pages are given.

    def view(self, after: int = 0) -> dict[str, Any]:
        """All that a page needs, with only the rounds after this one."""
        changes = [(number, each) for number, each in self._changes.items() if number >= after]
        return {
            "id": self.id,
            "name": self.folder.resolve().name,
            "state": self.state,
            "live": self.is_live,
            "now": time.time(),
            "since": self.presence.since,
            "closed_at": self.presence.closed_at,
            "awaited": self.settings.get("clients"),
            "clock": self.clock,
            "planned": self.planned_rounds,
            "scores": [score.view() for score in self.model_scores()],
            "notes": list(scores.notes_on(self.summary, self._names.clients)),
            "curve": self.curve(),
            "first": self.rounds[0]["round"] if self.rounds else 1,
            "after": after,
            "rounds": self.scored_rounds(after),
            "changes": [{"round": number, "moves": _net_changes(each)} for number, each in changes],
            "endless": self._is_endless,
            "drift": msgspec.to_builtins(self.drift),
            "devices": self.devices(),
            "sites": self.sites(),
        }

    @property
    def summary(self) -> scores.Summary:
        """As much of summary.json as its scores need."""
        return self._scores | {"rounds": self.rounds}

    def model_scores(self) -> list[scores.Score]:
        return scores.scores_of(self.summary)

    def curve(self) -> dict[str, Any]:
        """How to name and draw the score of each round."""
        last = self.rounds[-1] if self.rounds else {"accuracy": None}
        return scores.round_score(self._scores, last).view()

    def scored_rounds(self, after: int = 0) -> list[dict[str, Any]]:
        new = self.rounds[max(0, len(self.rounds) - self.server_state.round + after) :]
        found = (scores.round_score(self._scores, row) for row in new)
        pairs = zip(new, found, strict=True)
        return [row | {"score": score.value, "baseline": score.baseline} for row, score in pairs]

    def results(self) -> dict[str, Any]:
        """Its row of results.csv, once a round has closed."""
        found, totals, last = self._scores, self._totals, self.rounds[-1]
        kept = found.get("model_round") or last["round"]
        devices, sites, detector = self.devices(), self.sites(), found.get("detector", {})
        lead = next(iter(self.model_scores()), None)
        return {
            "score_name": lead and lead.title,
            "score": lead and lead.value,
            "baseline_name": lead and lead.baseline_name,
            "baseline": lead and lead.baseline,
            "metric": found.get("metric_name") or found.get("metric", "accuracy"),
            "test_metric": found.get("test_metric"),
            "test_accuracy": found.get("test_accuracy"),
            "test_balanced_accuracy": found.get("test_balanced_accuracy"),
            "validation_accuracy": {r["round"]: r["accuracy"] for r in self.rounds}.get(kept),
            "rounds": last["round"],
            "clock": self.clock,
            "seconds": last["seconds"],
            "bytes": totals["bytes"] + self._bytes_outside_rounds,
            "devices": len(devices) + sum(site["unlisted"] for site in sites),
            "updates": sum(row["updates"] for row in devices + sites if row.get("unlisted", 1)),
            "join_rate": totals["joined"] / totals["asked"] if totals["asked"] else None,
            "model_round": kept,
            "threshold": detector.get("threshold"),
            "flagged": detector.get("flagged"),
            "sites": len(sites) or None,
            "joules": totals["joules"] or None,
        }

    def devices(self) -> list[dict[str, Any]]:
        """A row for each device: its own clients, and those of each site under sites/."""
        rows = [self._row(name) for name in self._clients() if not self._is_site(name)]
        for name in sorted(self._sites, key=by_number):
            rows += [device | {"site": name} for device in self._sites[name].devices()]
        return rows

    def sites(self) -> list[dict[str, Any]]:
        """A row for each site. `unlisted` counts its devices if their own rows are not here."""
        rows = [self._row(name) for name in self._clients() if self._is_site(name)]
        for row in rows:
            site = self._sites.get(row["name"])
            members = len(site._clients()) if site else self._record(row["name"]).devices
            row |= {"members": members, "unlisted": 0 if site else members}
        return rows

    def device(self, name: str) -> dict[str, Any] | None:
        """One client's choices and ledger entries, or None if there is no such client."""
        if name not in self._clients():
            return next(filter(None, (site.device(name) for site in self._sites.values())), None)
        column = (self._devices.get(name) or Device(name)).column
        with self._snapshot() as stored:
            entries = [entry for entry, _ in stored.entries(name)]
            chosen = choices.choices_of(stored, name)
            return {
                "entries": [entry._asdict() | {"payoff": entry.payoff} for entry in entries],
                "choices": list(choices.explained(self.rounds, column, chosen, entries)),
            }

    def _clients(self) -> list[str]:
        names = {*self._devices, *self.presence.working, *self.presence.offline_since}
        return sorted(names, key=by_number)

    def _record(self, name: str) -> ClientRecord:
        return self.server_state.clients.get(name) or ClientRecord()

    def _is_site(self, name: str) -> bool:
        return name in self._sites or self._record(name).devices > 0

    def _row(self, name: str) -> dict[str, Any]:
        row = (self._devices.get(name) or Device(name)).view(
            self.presence if self.is_live else None
        )
        in_use = self.presence.in_use.get(name)
        return row | {
            "model_round": in_use and in_use.round,
            "predictions": in_use and in_use.predictions,
            "alarms": in_use and in_use.alarms,
            "alarm_threshold": in_use and in_use.threshold,
            "drift": self._last_drift.get(name),
            "display_name": self._names.clients.get(name, name),
            "site": None,
            "simulated_as": self._scores.get("kinds", {}).get(name),
            **dict.fromkeys(("epsilon", "simulated_epsilon")),
            self._epsilon_key: self._record(name).epsilon,
        }

    # Reading.

    @contextmanager
    def _snapshot(self) -> Iterator[Database]:
        """The database as of one moment. A value in it that cannot be used is told as damage."""
        with (
            Database(self.folder, read_only=True) as stored,
            stored.transaction(),
            stored.decoding("its history"),
        ):
            yield stored

    def _read_database(self) -> None:
        if not (self.folder / database.FILE).is_file():
            return self._reset()
        with self._snapshot() as stored:
            run = stored.fact("run") if stored.has_tables else None
            if run is None:
                return self._reset()
            server_state = stored.state()
            if run["id"] != self.id or server_state.round < self.server_state.round:
                self._reset()
            with suppress(InputError):
                self.settings = read_toml(self.folder / SETTINGS_FILE)
                self.settings.pop(RESUME, None)
            self._read_new_changes(stored)
            known = self.server_state
            if (server_state.round, server_state.ledger_length) > (
                known.round,
                known.ledger_length,
            ):
                self._read_new_rounds(stored)
            self.id, self.server_state = run["id"], server_state
            self.versions = stored.fact("versions") or {}
            self.drift = read_drift_log(stored)
            self._last_drift = {event.client: event.kind for event in self.drift.events}
            self._bytes_outside_rounds = sum(stored.other_bytes())
            self._epsilon_key = "simulated_epsilon" if is_noise_seeded(stored) else "epsilon"
            self._scores, self._names = summary.read_scores(stored), load_display_names(stored)
        return None

    def _read_new_changes(self, stored: Database) -> None:
        """By their place in the table, since `fedmq tune` adds to a round that has closed."""
        query = "SELECT rowid, * FROM changes WHERE rowid > ? ORDER BY rowid"
        for place, number, *change in stored.sql.execute(query, (self._changes_read,)):
            self._changes[int(number)].append(msgspec.convert(change, Change))
            self._changes_read = place

    def _read_new_rounds(self, stored: Database) -> None:
        known = self.server_state
        # The ledger may hold millions of entries, so it is read in step with the rounds.
        new_entries = (entry for entry, _ in stored.entries(after=known.ledger_length))
        ledger = groupby(new_entries, attrgetter("round"))
        upcoming = next(ledger, None)
        if upcoming and upcoming[0] == known.round:  # a site settled them after that round
            for entry in upcoming[1]:
                self._device(entry.client).add(entry)
            upcoming = next(ledger, None)
        for row in stored.rounds(known.round):
            entries: list[Entry] = []
            if upcoming and upcoming[0] == row["round"]:
                entries, upcoming = list(upcoming[1]), next(ledger, None)
            self._add_round(row, entries)
            if self._is_endless and len(self.rounds) > MAX_ENDLESS_ROUNDS:
                self._changes.pop(self.rounds.pop(0)["round"], None)
        for name, reason in choices.skip_reasons(stored, self.rounds[-1]["round"]).items():
            self._device(name).skip_reason = reason

    def _add_round(self, row: dict[str, Any], entries: list[Entry]) -> None:
        settled = {}
        for entry in entries:
            self._device(entry.client).add(entry)
            if entry.verdict == "settled":
                continue
            if entry.verdict != "accepted":
                settled[entry.client] = Cell.REFUSED
            elif entry.joined < entry.round:
                settled[entry.client] = Cell.LATE
        for name, cause in row["failures"].items():
            self._device(name).failure = cause
        cells = round_cells(row, settled)
        self._set_cells(cells, row)
        joiners = Counter(cells[name] for name in row["joined"])
        counts = {"joined": len(row["joined"]), "asked": len(row["joined"]) + len(row["skipped"])}
        self._totals.update(counts, bytes=row["bytes"], joules=row.get("joules") or 0)
        self.rounds.append(
            {key: row[key] for key in ROUND_KEYS}
            | {key: row.get(key) for key in _OPTIONAL_KEYS}
            | counts
            | {
                "moved": self._totals["bytes"],
                "joiners": {cell.name.lower(): count for cell, count in joiners.items()},
                "cells": bytes(ord("0") + d.cell for d in self._devices.values()).decode(),
            }
        )

    def _set_cells(self, cells: dict[str, Cell], row: dict[str, Any]) -> None:
        for name in sorted(cells.keys() - self._devices.keys()):
            self._device(name)
        invited = self._devices.keys() if row.get("invited") is None else set(row["invited"])
        for name, device in self._devices.items():
            silent = Cell.BUSY if name in invited else Cell.UNINVITED
            before, device.cell = device.cell, cells.get(name, silent)
            if device.cell is Cell.OFFLINE and before is not Cell.OFFLINE:
                device.offline_since_round = row["round"]
            elif before is Cell.OFFLINE and device.cell is not Cell.OFFLINE:
                device.offline_since_round = None

    def _device(self, name: str) -> Device:
        if name not in self._devices:
            self._devices[name] = Device(name, column=len(self._devices))
        return self._devices[name]


def _net_changes(changes: Iterable[Change]) -> list[dict[str, Any]]:
    """One change for each weight, with all its reasons: several rules may move it in a round."""
    net: dict[str, dict[str, Any]] = {}
    for change in changes:
        first: dict[str, Any] = {"weight": change.weight, "old": change.old, "reasons": []}
        merged = net.setdefault(change.weight, first)
        merged["new"] = change.new
        merged["reasons"].append(change.reason)
    return list(net.values())
