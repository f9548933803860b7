"""Knows a row again: in a later reading, and where exports of one log overlap."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
import xxhash

from fedmq_shared.data.notices import log
from fedmq_shared.data.tables.formats.cells import ranks
from fedmq_shared.data.tables.grids.grid import Grid
from fedmq_shared.data.tables.times.detection import Times
from fedmq_shared.schema import column_key
from fedmq_shared.tensors.packing import Array

_ROTATION = re.compile(r"(?<!\d)\.\d+\b|\.gz\b")  # as in log.1.csv, but not in 10.0.0.1.csv
_CHANCE = 0.01  # that two readings are equal, below which they are one
_SCHEDULE_SWINGS = 20  # the most pairs of a peak and a trough that a schedule is taken to have
_SAMPLE = 10_000
_HOUR = 3600  # by which a clock is set back in autumn
_LONG_SPAN = 10  # of times; fewer copies change no result


def hashes(grid: Grid, names: Collection[str], *, by_value: bool = False) -> Array:
    """A hash of each row's filled cells under `names`. `by_value`, 21.5 is the same as 21.50."""
    keys = np.zeros(len(grid.lines), np.uint64)
    for name in grid.columns.keys() & set(names):
        own = grid[name].hashes()
        if by_value and grid[name].is_numeric:
            values = grid[name].rough + np.pi  # so that 0 differs from an empty cell
            own = np.where(np.isnan(values), own, values.view("u8"))
        keys += mixed(own * np.uint64(xxhash.xxh64_intdigest(column_key(name).encode()) | 1))
    return keys


def row_keys(grid: Grid, label: str) -> Array:
    """A hash of each row but its label, and of how many rows above are the same."""
    keys = hashes(grid, grid.columns.keys() - {label})
    return mixed(keys + ranks(keys).view("u8"))


def are_measured(columns: Iterable[Array], contents: Array) -> bool:
    """Whether readings vary as no schedule does: nearly all differ, or they swing in many ways."""
    for values in columns:
        values = values[np.isfinite(values)]
        levels = values[np.diff(values, prepend=np.nan) != 0]
        turns = levels[1:-1][np.diff(np.diff(levels) > 0)]
        swings = np.sort(np.column_stack([turns[:-1], turns[1:]]))
        if len(np.unique(swings[:_SAMPLE], axis=0)) > _SCHEDULE_SWINGS:
            return True
    return len(np.unique(contents)) > max(0.9 * len(contents), 9)


def once_each(
    grid: Grid, times: Times, contents: Array, devices: Array, columns: Iterable[Array]
) -> Array:
    """The mask of a table's rows that are not surely copies.

    Exports overlap in a span of times that all have their rows more often than is usual.
    """
    stamps = mixed(times.values.view("u8"))
    if np.diff(np.sort(stamps + contents)).all():
        return np.ones(len(stamps), bool)
    order, runs = np.argsort(devices, kind="stable"), np.empty_like(stamps)
    runs[order] = np.cumsum(stamps[order] != np.roll(stamps[order], 1))  # of rows with one time
    polls = _polls(mixed(runs) + contents)
    devices, keys = devices + mixed(polls), stamps + contents + mixed(polls)
    starts, moments, sizes = grouped(stamps + devices)
    firsts, rows, counts = grouped(keys)
    copies = np.zeros_like(sizes)  # how often all that a device logged at a time is there
    np.gcd.at(copies, moments[firsts], counts)
    visits = np.bincount(moments[grouped(runs + devices)[0]])  # places in the file
    copies = np.where((visits > 1) & (copies % visits == 0), visits, copies)
    usual = np.quantile(sizes[copies == copies.min()] / copies.min(), 0.99)
    crowding = np.maximum(np.round(sizes / usual), visits if polls.any() else 1)
    crowding[np.isnan(times.values[starts])] = 1
    copies = np.minimum(crowding, copies)
    np.add.at(readings := np.zeros(len(sizes), np.uint64), moments[firsts], contents[firsts])
    order = np.lexsort([times.values[starts], devices[starts]])
    is_sure, is_open = np.zeros((2, len(sizes)), bool)
    is_sure[order], is_open[order] = _overlaps(
        _spans(crowding[order] > 1, devices[starts][order]),
        copies[order] > 1,
        readings[order],
        times.values[starts][order] if times.are_seconds else np.zeros(len(order)),
        is_measured=are_measured((each[np.sort(firsts)] for each in columns), contents[firsts]),
    )
    is_later = ranks(keys) >= counts[rows] / copies[moments]
    may_be_copy = is_later & is_open[moments]
    if 2 * np.count_nonzero(polls == 1) == len(polls):  # as in a table that is there twice, sorted
        may_be_copy = polls == 1
    if may_be_copy.any():
        note = (
            "%s: from line %d, %d rows have the time and values of earlier ones. They stay, as a "
            "clock can give a time twice. If exports overlap there, remove the copies."
        )
        log.warning(note, grid.path.name, grid.lines[may_be_copy][0], may_be_copy.sum())
    return np.asarray(~(is_later & is_sure[moments]))


def _polls(keys: Array) -> Array:
    """Numbers the rows of each key, if the logger writes faster than its readings change."""
    firsts, _, counts = grouped(keys)
    counts = counts[np.argsort(firsts)]
    is_habit = (counts > 1).mean() > 0.9 or np.count_nonzero(np.diff(counts)) > 0.2 * len(counts)
    return ranks(keys).view("u8") if is_habit else np.zeros_like(keys)


def _spans(is_crowded: Array, devices: Array) -> Array:
    """A number for each run of a device's times that are crowded, or that are not."""
    return np.cumsum(np.insert(np.diff(is_crowded) | (np.diff(devices) != 0), 0, False))


def _overlaps(
    spans: Array, is_copied: Array, readings: Array, seconds: Array, *, is_measured: bool
) -> tuple[Array, Array]:
    """The masks of the times in spans that are surely an overlap, and in long ones that may be.

    A clock gives a time twice if it jitters or is set back, and steady readings are then equal.
    """
    firsts, _, sizes = grouped(spans)
    lasts, agreed = firsts + sizes - 1, np.bincount(spans, is_copied)
    is_whole = agreed + ~is_copied[firsts] + ~is_copied[lasts] >= sizes
    is_change = np.insert(np.diff(readings) != 0, 0, True)
    changes = np.bincount(spans, is_change & is_copied) - (is_change & is_copied)[firsts]
    _, kinds, counts = grouped(readings)
    distinct = grouped(mixed(spans.view("u8")) + readings)[0]
    distinct = distinct[is_copied[distinct]]
    chances = np.log(counts[kinds[distinct]] / len(kinds))
    chance = np.exp(np.bincount(spans[distinct], chances, len(sizes)))
    chance = np.maximum(chance, (1 - is_change.mean()) ** (changes + 1))  # that readings hold
    lasting = seconds[lasts] - seconds[firsts]
    is_hour = np.abs(lasting * sizes / np.maximum(sizes - 1, 1) - _HOUR) < 0.05 * _HOUR
    is_long = (sizes > 2) & ~is_hour & ((lasting > _HOUR) | (changes > 2))
    is_sure = is_whole & is_long | is_measured & (agreed > 0.9 * sizes) & (chance < _CHANCE)
    return is_sure[spans], (is_whole & ~is_sure & (sizes >= _LONG_SPAN))[spans]


def once_in_all(
    paths: Sequence[Path], times: list[Array], contents: list[Array], columns: list[list[Array]]
) -> list[Array]:
    """For each table, the mask of the rows outside any span that is surely an earlier one's too."""
    logs = [_by_time(*each) for each in zip(times, contents, strict=True)]
    stops = np.cumsum([len(moments) for moments, _ in logs])
    firsts, same, _ = grouped(np.concatenate([mixed(t.view("u8")) + sums for t, sums in logs]))
    owners = np.split(np.searchsorted(stops, firsts[same], "right"), stops[:-1])
    kept, twins = [np.ones(len(each), bool) for each in times], []
    for at, (moments, sums) in enumerate(logs):
        for earlier in np.unique(owners[at][owners[at] < at]):
            if not len(shared := _shared_span(moments, sums, *logs[earlier])):
                continue
            _, kinds, counts = grouped(sums)
            chance = np.prod(counts[np.unique(kinds[shared])] / len(sums))
            names = {Path(_ROTATION.sub("", str(paths[each]))) for each in (earlier, at)}
            is_rotated = len(names) == 1 and names <= set(paths)
            if is_rotated or (chance < _CHANCE and are_measured(columns[at], sums)):
                kept[at] &= ~np.isin(times[at], moments[shared])
            elif len(np.unique(kinds[shared])) > 1:
                twins.append((paths[earlier].name, paths[at].name))
                break
    if twins:
        note = (
            "%s and %s have the same rows for a time, and are read as two devices. If they are "
            "one logger's, name them like log.csv and log.1.csv."
        )
        log.warning(note, *twins[0])
    return kept


def _by_time(times: Array, contents: Array) -> tuple[Array, Array]:
    """A table's times in order, and a hash of what it holds for each."""
    moments, places = np.unique(times, return_inverse=True)
    np.add.at(sums := np.zeros(len(moments), np.uint64), places, contents)
    return moments[np.isfinite(moments)], sums[np.isfinite(moments)]


def _shared_span(times: Array, sums: Array, other_times: Array, other_sums: Array) -> Array:
    """The places in `times` where two logs agree, if they do wherever both run, but at the ends."""
    inside = np.flatnonzero((times >= other_times[0]) & (times <= other_times[-1]))
    places = np.searchsorted(other_times, times[inside])
    is_there, is_same = other_times[places] == times[inside], other_sums[places] == sums[inside]
    is_full = is_there.sum() > 0.75 * max(len(inside), int(np.ptp(places)))
    return inside.compress(is_there & is_same & is_full & is_same[is_there][1:-1].all())


def grouped(keys: Array) -> tuple[Array, Array, Array]:
    """The first row of each distinct key, the number of each row's key, and each key's count."""
    return np.unique(keys, return_index=True, return_inverse=True, return_counts=True)[1:]


def mixed(numbers: Array) -> Array:
    """Spreads 64-bit numbers evenly, by the last steps of SplitMix64. It leaves 0 as it is."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return numbers
