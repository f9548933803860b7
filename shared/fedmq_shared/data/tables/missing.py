"""The ways in which a table says that there was no reading."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from fedmq_shared.data.tables.cells import Cells
from fedmq_shared.tensors.packing import Array

log = logging.getLogger("fedmq")

_ANYWHERE = ["", "na", "n/a", "#n/a", "nan", "null"]
_AMONG_NUMBERS = [
    *("-", "--", "---", "?", "\u2013", "\u2014", "\\n"),
    *("unavailable", "unknown", "undefined", "missing", "nil"),
]
_MIN_DISTINCT = 10  # with fewer, a column is more likely codes or steps than measurements


class Missing:
    """The usual words for no reading, with the words and numbers of --missing."""

    def __init__(self, given: Sequence[str]) -> None:
        texts = [text.lower().replace("−", "-") for text in given]
        anywhere = [*_ANYWHERE, *texts]
        self.numbers: list[float] = []
        for text in texts:
            with suppress(ValueError):
                self.numbers.append(float(text.replace(",", ".")))
        self._unreadable = [text for text in anywhere if not _is_finite_number(text)]

    def among_numbers(self, cells: Cells) -> Array:
        """Which cells of a column of measurements are a word for no reading."""
        return _are_words(cells, [*self._unreadable, *_AMONG_NUMBERS, "none"], prefix="'?")

    def among_names(self, cells: Cells) -> Array:
        """Which cells of a label or a category are empty. `unknown` or `-` may be a class."""
        empty, doubtful = (_are_words(cells, w) for w in (self._unreadable, _AMONG_NUMBERS))
        if doubtful.any() and cells.looks_like("^[-+]?[0-9]").mean() > 0.5:
            empty |= doubtful
        if self.numbers:
            odd = np.isnan(cells.floats)
            plain = cells.filter(odd).mapped(lambda c: c.replace("−", "-", 1).replace(",", ".", 1))
            empty[odd] |= np.isin(plain.floats, self.numbers)
            empty |= np.isin(cells.floats, self.numbers)
        return empty


def _are_words(cells: Cells, words: Sequence[str], prefix: str = "") -> Array:
    """The mask of the cells that are one of `words`, none of which is a finite number."""
    either = "|".join(map(re.escape, words)).replace(r"\-", "[-−]")
    mask: Array = ~np.isfinite(cells.floats)
    mask[mask] = cells.filter(mask).where(re.compile(f"(?i){prefix}({either})").fullmatch)
    return mask


def _is_finite_number(text: str) -> bool:
    try:
        return math.isfinite(float(text.replace(",", ".")))
    except ValueError:
        return False


def warn_of_sentinels(path: Path, columns: Mapping[str, Array]) -> None:
    """Warns of numbers, such as -999, that seem to stand for no reading."""
    found = defaultdict(list)
    for name, values in columns.items():
        for sentinel in _sentinels(values[~np.isnan(values)]):
            found[f"{sentinel:.7g}"].append(name)
    for value, names in found.items():
        log.warning(
            '%s: %s in %s is far from the other values, and looks like "no reading". '
            "If it is, add --missing=%s.",
            *(path.name, value, ", ".join(names[:10]), value),
            extra={"about": value},
        )


def _sentinels(values: Array) -> list[float]:
    """The extreme values that lie far from the rest, and recur or are all nines."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= _MIN_DISTINCT:
        return []
    inner, found = distinct[1:-1].astype(float), []
    std = math.sqrt(np.cov(inner, fweights=counts[1:-1]))
    for end in (0, -1):
        value, gap = float(distinct[end]), abs(distinct[end] - inner[end])
        is_nines = re.fullmatch(r"-?99+(\.9+)?", f"{value:.7g}")
        is_only_negative = value < 0 <= inner[0] and gap > 10 * np.median(np.diff(inner))
        is_usual = is_nines or value < 0 or math.log2(value + 1).is_integer()  # such as 65535
        is_far = gap > (2 * std if is_usual else np.ptp(inner)) or (end == 0 and is_only_negative)
        if value and is_far and (counts[end] > 2 or is_nines):  # 0 is a machine that is off
            found.append(value)
    return found
