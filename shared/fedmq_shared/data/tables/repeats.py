"""Knows a row again: in a later reading, and where exports of one log overlap."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import xxhash

from fedmq_shared.data.notices import log
from fedmq_shared.data.tables.grid import Grid
from fedmq_shared.data.tables.stretches import ranks
from fedmq_shared.schema import column_key
from fedmq_shared.tensors.packing import Array

_ROTATION = re.compile(r"(?<!\d)\.\d+\b|\.gz\b")  # as in log.1.csv, but not in 10.0.0.1.csv
_CHANCE = 0.01  # that two devices give the same readings, below which they are one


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


def once_each(times: Array, contents: Array, devices: Array) -> Array:
    """The mask of a table's rows that are no copies.

    Equal rows are honest where a time has no more rows than others have, as under a coarse clock.
    """
    keys = mixed(times.view("u8")) + contents
    if np.diff(np.sort(keys)).all():
        return np.ones(len(keys), bool)
    _, moments, sizes = grouped(mixed(times.view("u8")) + devices)
    firsts, rows, counts = grouped(keys)
    copies = np.zeros_like(sizes)  # how often all that a device logged at a time is there
    np.gcd.at(copies, moments[firsts], counts)
    usual = sizes[copies == 1] if (copies == 1).any() else sizes / copies.min()
    copies = np.round(sizes / np.quantile(usual, 0.99)).clip(1, copies)
    is_first: Array = ranks(keys) < counts[rows] / copies[moments]
    return is_first | np.isnan(times) | (len(sizes) < 3)


def once_in_all(paths: Sequence[Path], times: list[Array], contents: list[Array]) -> list[Array]:
    """For each table, the mask of the rows outside any span of time that an earlier one has too."""
    logs = [_by_time(*each) for each in zip(times, contents, strict=True)]
    stops = np.cumsum([len(moments) for moments, _ in logs])
    firsts, same, _ = grouped(np.concatenate([mixed(t.view("u8")) + sums for t, sums in logs]))
    owners = np.split(np.searchsorted(stops, firsts[same], "right"), stops[:-1])
    kept = [np.ones(len(each), bool) for each in times]
    for at, (moments, sums) in enumerate(logs):
        for earlier in np.unique(owners[at][owners[at] < at]):
            if not len(shared := _shared_span(moments, sums, *logs[earlier])):
                continue
            _, kinds, counts = grouped(sums)
            names = {_ROTATION.sub("", str(paths[each])) for each in (earlier, at)}
            if len(names) == 1 or np.prod(counts[np.unique(kinds[shared])] / len(sums)) < _CHANCE:
                kept[at] &= ~np.isin(times[at], moments[shared])
            elif len(np.unique(kinds[shared])) > 1:
                log.warning(
                    "%s and %s have the same rows for a time, and are read as two devices. If they "
                    "are one logger's, name them like log.1.csv and log.2.csv.",
                    *(paths[earlier].name, paths[at].name),
                )
                break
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
