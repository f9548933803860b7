"""Values that no sensor measured: error codes and the like, far from all of a column's others."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedmq_shared.tensors.packing import Array

log = logging.getLogger("fedmq")

LARGEST = 1e30
# The width of the empty gap before a value, in ranges of the values on its other side:
_ABSURD, _FAR, _FAR_FOR_A_CODE, _SUSPECT = 1000, 20, 3, 1
_MIN_ROWS, _MIN_LEVELS, _MAX_CODES, _MAX_SHARE = 20, 10, 5, 0.2
_CODE = re.compile(r"9{3,}|127|255|1023|4095|3276[78]|6553[56]|214748364[78]|429496729[56]")


def glitches(path: Path, columns: Mapping[str, Array]) -> dict[str, Array]:
    """A mask for each column that has glitches. It names them, and far values that may be real."""
    masks, named = {}, defaultdict(list)
    for name, values in columns.items():
        sure, suspects = _far_values(values[~np.isnan(values)])
        if sure:
            masks[name] = np.isin(values, sure)
        for is_sure, found in ((True, sure[:_MAX_CODES]), (False, suspects)):
            for value in found:
                named[f"{value:.7g}", is_sure].append(name)
    for (text, is_sure), names in named.items():
        fate = (
            "and is set aside as no reading, as with"
            if is_sure
            else 'and looks like "no reading". If it is, add'
        )
        log.warning(
            "%s: %s in %s is far from the other values, %s --missing=%s.",
            *(path.name, text, ", ".join(names[:10]), fate, text),
            extra={"about": text},
        )
    return masks


def _far_values(values: Array) -> tuple[list[float], list[float]]:
    """The values that are surely no readings, and those that recur and may be none."""
    levels, counts = np.unique(values, return_counts=True)
    is_far = np.abs(levels) > LARGEST
    if len(values) < _MIN_ROWS or is_far.all():
        return levels[is_far].tolist(), []
    if len(levels) == 1:  # a dead sensor
        return [value for value in levels.tolist() if _is_code(value) and abs(value) > 5000], []
    levels, counts, sure = levels[~is_far], counts[~is_far], levels[is_far].tolist()
    below = np.cumsum(counts) / counts.sum()
    low, high = np.searchsorted(below, [_MAX_SHARE, 1 - _MAX_SHARE])
    # Each side is judged by the other's bulk, so that no glitch hides behind another.
    least, most = levels[low], levels[high]
    above = _beyond(levels[low:], counts[low:], high - low, most)
    under = _beyond(-levels[high::-1], counts[high::-1], high - low, -least)
    return [*sure, *above[0], *(-v for v in under[0])], [*above[1], *(-v for v in under[1])]


def _beyond(
    levels: Array, counts: Array, start: int, usual: float
) -> tuple[list[float], list[float]]:
    """As `_far_values`, for the rising `levels` after the one at `start`."""
    spans = levels[:-1] - levels[0]
    gaps = np.diff(levels) / np.where(spans > 0, spans, max(abs(usual), 1))
    suspects: list[float] = []
    for at in start + np.flatnonzero(gaps[start:] > _SUSPECT):
        value, gap, rest = levels[at + 1], gaps[at], levels[at + 1 :]
        is_graded = at >= _MIN_LEVELS / 2  # or else they are states, which may lie anywhere
        is_code = _is_code(value) and (is_graded or abs(value) > 5000)
        # A tail is heavy if its last half is longer than the rest. Its gaps may then be wide too.
        weight = max(1, spans[at] / (spans[at // 2] or np.inf) / 4)
        is_alone = is_graded and len(rest) <= _MAX_CODES and gap > _FAR * weight
        is_absurd = gap > _ABSURD * weight and (is_graded or value > 1e6)
        is_a_state = len(rest) > max(_MAX_CODES, 0.01 * counts.sum()) and rest[-1] < 2 * value
        if (
            value
            and not is_a_state
            and (is_alone or is_absurd or (is_code and gap > _FAR_FOR_A_CODE))
        ):
            return rest.tolist(), suspects
        if value and is_graded and len(rest) == 1 and (counts[at + 1] > 1 or is_code) and gap > 2:
            suspects.append(value)
    return [], suspects


def _is_code(value: float) -> bool:
    return abs(value) > 99 and bool(_CODE.fullmatch(re.sub(r"\D", "", f"{value:.10g}")))
