"""The ways in which a table says that there was no reading."""

import re
from collections.abc import Sequence

import numpy as np

from fedmq_shared.data.tables.cells import Cells
from fedmq_shared.tensors.packing import Array

_ANYWHERE = ["", "na", "n/a", "#n/a", "nan", "null"]
_AMONG_NUMBERS = [
    *("-", "--", "---", "?", "\u2013", "\u2014", "\\n", "-nan", "inf", "-inf", "ovf"),
    *("unavailable", "unknown", "undefined", "missing", "nil"),
]


class Missing:
    """The usual words for no reading, with the words and numbers of --missing."""

    def __init__(self, given: Sequence[str]) -> None:
        numbers = Cells.of(map(_plainly, given)).floats
        self.numbers = numbers[~np.isnan(numbers)]
        words = (text for text, number in zip(given, numbers, strict=True) if np.isnan(number))
        self._words = [*_ANYWHERE, *(word.replace("−", "-") for word in words)]

    def among_numbers(self, cells: Cells) -> Array:
        """Which cells of a column of measurements are a word for no reading."""
        return _are_words(cells, [*self._words, *_AMONG_NUMBERS, "none"], prefix="'?")

    def among_names(self, cells: Cells) -> Array:
        """Which cells of a label or a category are empty. `unknown` or `-` may be a class."""
        empty, doubtful = (_are_words(cells, words) for words in (self._words, _AMONG_NUMBERS))
        if doubtful.any() and cells.looks_like("^[-+]?[0-9]").mean() > 0.5:
            empty |= doubtful
        if len(self.numbers):
            empty |= np.isin(cells.mapped(_plainly).floats, self.numbers)
        return empty


def _plainly(number: str) -> str:
    return number.replace("−", "-").replace(",", ".", 1)


def _are_words(cells: Cells, words: Sequence[str], prefix: str = "") -> Array:
    either = "|".join(map(re.escape, words)).replace(r"\-", "[-−]")
    has_digits = any(re.search("[0-9]", word) for word in words)
    mask: Array = np.isnan(cells.floats) if has_digits else ~cells.looks_like("[0-9]")
    if mask.any():
        mask[mask] = cells[mask].where(re.compile(f"(?i){prefix}({either})").fullmatch)
    return mask
