"""A column of text, on which a test is made once for all the cells that are alike."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import compress, count, islice

import numpy as np

from fedmq_shared.tensors.packing import Array

_BATCH = 20_000  # a larger dictionary outgrows the processor's cache
_FLOAT = r"(?ai)^[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)$"
_TO_ONES = str.maketrans("23456789", "1" * 8)


class Cells:
    """The cells of one column, as codes into a list that holds few texts twice."""

    def __init__(self, texts: list[str], codes: Array) -> None:
        self._coded = texts, codes

    @staticmethod
    def of(cells: Iterable[str]) -> "Cells":
        rest = iter(cells)
        batches = iter(lambda: list(islice(rest, _BATCH)), [])
        return Cells.joined([Cells(*_numbered(batch)) for batch in batches])

    @staticmethod
    def repeated(text: str, length: int) -> "Cells":
        return Cells([text], np.zeros(length, np.int32))

    @staticmethod
    def joined(parts: Iterable["Cells"]) -> "Cells":
        texts: list[str] = []
        codes = [np.zeros(0, np.int32)]
        for part in parts:
            codes.append(part._coded[1] + len(texts))
            texts += part._coded[0]
        return Cells(texts, np.concatenate(codes))

    def __len__(self) -> int:
        return len(self._coded[1])

    def __iter__(self) -> Iterator[str]:
        texts, codes = self._coded
        return map(texts.__getitem__, codes.tolist())

    def take(self, rows: Array) -> "Cells":
        texts, codes = self._coded
        return Cells.of(map(texts.__getitem__, codes[rows].tolist()))

    def filter(self, kept: Array) -> "Cells":
        return self if kept.all() else self.take(np.flatnonzero(kept))

    def head(self, length: int) -> "Cells":
        return self if len(self) <= length else self.take(np.arange(length))

    def at(self, row: int) -> str:
        return next(iter(self.take(np.array([row]))))

    def distinct(self) -> list[str]:
        """The different texts, in the order in which they first appear."""
        return list(dict.fromkeys(self._coded[0]))

    def numbered(self) -> tuple[list[str], Array]:
        """The different texts, and the index of each cell among them."""
        texts, codes = self._coded
        distinct, places = _numbered(texts)
        return distinct, places[codes]

    def mapped(self, change: Callable[[str], str]) -> "Cells":
        texts, codes = self._coded
        return Cells(list(map(change, texts)), codes)

    def computed(self, function: Callable[[str], object], dtype: type) -> Array:
        """The function's value for each cell."""
        texts, codes = self._coded
        values: Array = np.fromiter(map(function, texts), dtype, len(texts))[codes]
        return values

    def where(self, test: Callable[[str], object]) -> Array:
        """The mask of the cells that pass the test."""
        return self.computed(test, bool)

    def looks_like(self, pattern: str) -> Array:
        """The mask of the cells with a match of `pattern`, which must treat 1 to 9 alike."""
        mask: Array = self._shapes.where(re.compile(pattern).search)[self._coded[1]]
        return mask

    @cached_property
    def floats(self) -> Array:
        """The cells that are numbers as a program writes them, with NaN for the others."""
        texts, codes = self._coded
        are_floats = self._shapes.where(re.compile(_FLOAT).search)
        values = np.full(len(texts), np.nan)
        values[are_floats] = np.fromiter(map(float, compress(texts, are_floats.tolist())), float)
        floats: Array = values[codes]
        return floats

    def ranks(self) -> Array:
        """The place of each cell among the different texts, when those are sorted."""
        texts, codes = self._coded
        unsorted = np.array(texts, object)
        order = np.argsort(unsorted, kind="stable")
        ranks = np.zeros(len(texts), int)
        ranks[order[1:]] = np.cumsum(unsorted[order[1:]] != unsorted[order[:-1]])
        of_cells: Array = ranks[codes]
        return of_cells

    @cached_property
    def _shapes(self) -> "Cells":
        """Each text with 1 for the digits 1 to 9, which leaves few kinds of time or number."""
        texts = self._coded[0]
        batches = (texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH))
        return Cells.joined(Cells.of(_with_ones(batch)) for batch in batches)


def _numbered(texts: Sequence[str]) -> tuple[list[str], Array]:
    places = dict(zip(dict.fromkeys(texts), count()))
    if len(places) == len(texts):
        return list(places), np.arange(len(texts), dtype=np.int32)
    return list(places), np.fromiter(map(places.__getitem__, texts), np.int32, len(texts))


def _with_ones(texts: list[str]) -> list[str]:
    shapes = "\0".join(texts).translate(_TO_ONES).split("\0")
    return shapes if len(shapes) == len(texts) else texts  # a cell may hold a NUL itself
