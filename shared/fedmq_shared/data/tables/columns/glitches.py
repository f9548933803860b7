"""Values that no sensor measured: error codes and the like, far from all of a column's others."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedmq_shared.data.notices import log
from fedmq_shared.tensors.packing import Array

LARGEST = 1e30
# The width of the empty gap before a value, in ranges of the values on its other side:
_ABSURD, _FAR, _FAR_FOR_A_CODE, _SUSPECT = 1000, 20, 3, 1
_MIN_ROWS, _MIN_LEVELS, _MAX_CODES, _MAX_SHARE, _RARE_SHARE = 20, 10, 5, 0.2, 0.025
_CODE = re.compile(r"9{3,}|127|255|1023|4095|3276[78]|6553[56]|214748364[78]|429496729[56]")
_SET_ASIDE = "is set aside as no reading, as with"
_MAY_BE_NONE = 'looks like "no reading". If it is, add'
_MAX_IDLE = 5  # what a meter shows while its load is off
_MAX_FULL_SCALE = 5000  # a positive code below it, such as 255, may be a real reading


def glitches(path: Path, columns: Mapping[str, Array]) -> dict[str, Array]:
    """A mask for each column that has glitches. It names them, and far values that may be real."""
    masks, named = {}, defaultdict(list)
    for name, values in columns.items():
        sure, suspects = _far_values(values[~np.isnan(values)])
        if sure:
            masks[name] = np.isin(values, sure)
        for value in (*sure[:_MAX_CODES], *suspects):
            named[f"{value:.7g}", _SET_ASIDE if value in sure else _MAY_BE_NONE].append(name)
    for (text, fate), names in named.items():
        note = "%s: %s in %s is far from the other values, and %s --missing=%s."
        log.warning(note, path.name, text, ", ".join(names[:10]), fate, text, extra={"about": text})
    return masks


def _far_values(values: Array) -> tuple[list[float], list[float]]:
    """The values that are surely no readings, and those that recur and may be none."""
    levels, counts = np.unique(values, return_counts=True)
    is_far = np.abs(levels) > LARGEST
    if len(values) < _MIN_ROWS or is_far.all():
        return levels[is_far].tolist(), []
    if len(levels) == 1:  # a dead sensor
        return [v for v in levels.tolist() if _is_code(v) and abs(v) > _MAX_FULL_SCALE], []
    levels, counts, sure = levels[~is_far], counts[~is_far], levels[is_far].tolist()
    bulk = counts.copy()
    if len(levels) > _MIN_LEVELS:  # a code is not the usual value, however long an outage lasts
        bulk[[at for at in np.flatnonzero(counts > 0.1 * len(values)) if _is_code(levels[at])]] = 0
    low, high = np.searchsorted(np.cumsum(bulk) / bulk.sum(), [_MAX_SHARE, 1 - _MAX_SHARE])
    # Each side is judged by the other's bulk, so that no glitch hides behind another.
    above = _beyond(values, levels[low:], high - low)
    under = _beyond(values, levels[high::-1], high - low)
    return [*sure, *above[0], *under[0]], [*above[1], *under[1]]


def _beyond(values: Array, levels: Array, start: int) -> tuple[list[float], list[float]]:
    """As `_far_values`, for the `levels` after the one at `start`. They lead away from the bulk."""
    spans = np.abs(levels[:-1] - levels[0])
    gaps = np.abs(np.diff(levels)) / np.where(spans > 0, spans, max(abs(levels[start]), 1))
    suspects: list[float] = []
    for at in (start + np.flatnonzero(gaps[start:] > _SUSPECT)).tolist():
        value, gap, rest = levels[at + 1], gaps[at], levels[at + 1 :]
        if not value:
            continue
        is_beyond = np.isin(values, rest)
        is_graded = at >= _MIN_LEVELS / 2  # or else they are states, which may lie anywhere
        # A tail is heavy if its last half is longer than the rest. Its gaps may then be wide too.
        weight = max(1, spans[at] / (spans[at // 2] or np.inf) / 4)
        is_code = gap > _FAR_FOR_A_CODE and _are_codes(values, is_beyond, is_graded=is_graded)
        is_spike = is_graded and gap > _FAR * weight and _are_spikes(values, is_beyond)
        is_absurd = abs(value) > 1e6 and gap > _ABSURD * weight
        if is_code or is_spike or (is_absurd and (len(rest) <= _MAX_CODES or gap > _ABSURD**2)):
            return rest.tolist(), suspects
        if is_graded and len(rest) == 1 and (is_beyond.sum() > 1 or _is_code(value)) and gap > 2:
            suspects.append(value)
    return [], suspects


def _are_codes(values: Array, is_far: Array, *, is_graded: bool) -> bool:
    """Whether nearly all of the far values are error codes."""
    levels, counts = np.unique(values[is_far], return_counts=True)
    if len(levels) > 2 * _MAX_CODES:
        return False
    is_code = np.array([_is_code(level) for level in levels])
    if not (is_graded and _are_rare(is_far)):
        is_code &= (levels < 0) | (levels > _MAX_FULL_SCALE) | np.isin(levels, [999, 999.9])
    return bool(counts[is_code].sum() > 0.9 * counts.sum())


def _are_spikes(values: Array, is_far: Array) -> bool:
    """Whether far values are unlike a load that is switched on, or a storm in a dry month."""
    far, others = values[is_far], values[~is_far]
    levels = np.unique(far)
    is_few = len(levels) <= _MAX_CODES
    is_stuck = is_few and len(far) >= 3 * len(levels) and (levels % 1).all()  # a load would vary
    if not (is_stuck or _are_rare(is_far)) or (others == 0).mean() > 0.5:
        return False
    if is_stuck or (is_few and far.max() < 0 < np.median(others)):
        return True
    are_brief = (is_far[1:] & is_far[:-1]).sum() < 0.25 * len(far)
    least, usual = np.quantile(np.abs(others), [0.05, 0.5])
    is_never_idle = least > max(0.5 * usual, _MAX_IDLE)
    return bool(are_brief and (is_few or is_never_idle))


def _are_rare(is_far: Array) -> bool:
    return bool(is_far.sum() <= max(1, _RARE_SHARE * len(is_far)))


def _is_code(value: float) -> bool:
    return abs(value) > 99 and bool(_CODE.fullmatch(re.sub(r"\D", "", f"{value:.10g}")))
