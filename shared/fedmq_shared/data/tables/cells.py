"""A column of text, on which a test is made once for all the cells that are alike."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmq_shared.tensors.packing import Array

_SPREAD = np.uint64(0x9E3779B97F4A7C15)
_FLOAT = r"(?ai)^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?$"


@dataclass(frozen=True)
class Cells:
    """The cells of one column, as codes into its different texts, which are UTF-8."""

    texts: Array
    codes: Array

    @staticmethod
    def packed(texts: Array) -> "Cells":
        """As `np.unique` would give, but by a hash table, which is several times as fast."""
        hashes = _hashes(texts)
        in_order = np.sort(hashes)
        distinct = np.append(in_order[:1], in_order[1:][in_order[1:] != in_order[:-1]])
        if len(distinct) == len(texts):
            return Cells(texts, np.arange(len(texts), dtype=np.int32))
        bits = len(distinct).bit_length() + 3
        table, shift = np.zeros(2**bits, np.int32), np.uint64(64 - bits)
        table[distinct * _SPREAD >> shift] = np.arange(len(distinct))
        codes = table.take((hashes * _SPREAD >> shift).view(np.int64))
        collided = np.flatnonzero(distinct.take(codes) != hashes)
        codes[collided] = np.searchsorted(distinct, hashes[collided])
        rows = np.empty(len(distinct), int)
        rows[codes] = np.arange(len(codes))
        return Cells(texts[rows], codes)

    @staticmethod
    def of(cells: Iterable[str]) -> "Cells":
        return Cells.packed(np.array([cell.encode() for cell in cells], bytes))

    @staticmethod
    def joined(parts: Sequence["Cells"]) -> "Cells":
        texts = Cells.packed(np.concatenate([part.texts for part in parts]))
        starts = np.cumsum([0, *(len(part.texts) for part in parts)])
        codes = [texts.codes[start:].take(p.codes) for start, p in zip(starts, parts, strict=False)]
        return Cells(texts.texts, np.concatenate(codes))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Array) -> "Cells":
        codes = self.codes[rows]
        is_used = np.bincount(codes, minlength=len(self.texts)) > 0
        return Cells(self.texts[is_used], (np.cumsum(is_used, dtype=np.int32) - 1)[codes])

    def at(self, row: int) -> str:
        return text_of(self.texts[self.codes[row]])

    @cached_property
    def distinct(self) -> list[str]:
        return list(map(text_of, self.texts.tolist()))

    def counts(self) -> Array:
        return np.bincount(self.codes, minlength=len(self.texts))

    def filled(self) -> Array:
        return self._of_cells(self.texts != b"")

    def hashes(self) -> Array:
        """A number for each cell that follows from its text alone, and is 0 if it is empty."""
        return self._of_cells(_hashes(self.texts))

    def mapped(self, change: Callable[[str], str]) -> "Cells":
        changed = Cells.of(map(change, self.distinct))
        return Cells(changed.texts, changed.codes[self.codes])

    def where(self, test: Callable[[str], object]) -> Array:
        """The mask of the cells that pass the test."""
        return self._of_cells(np.fromiter(map(test, self.distinct), bool, len(self.texts)))

    def looks_like(self, pattern: str) -> Array:
        """The mask of the cells with a match of `pattern`, which must treat 1 to 9 alike."""
        return self._of_cells(self._shapes.where(re.compile(pattern).search))

    @cached_property
    def floats(self) -> Array:
        """The cells that are numbers as a program writes them, with NaN for the others."""
        are_floats = self._shapes.where(re.compile(_FLOAT).search)
        values = np.full(len(self.texts), np.nan)
        values[are_floats] = np.fromiter(map(float, self.texts[are_floats].tolist()), float)
        return self._of_cells(values)

    def with_ones(self, digits: bytes) -> "Cells":
        """The different texts with 1 for `digits`, which leaves few kinds of time or number."""
        content = self.texts.tobytes().translate(bytes.maketrans(digits, b"1" * len(digits)))
        return Cells.packed(np.frombuffer(content, self.texts.dtype))

    @cached_property
    def _shapes(self) -> "Cells":
        return self.with_ones(b"23456789")

    def _of_cells(self, of_texts: Array) -> Array:
        if of_texts.dtype == bool and (of_texts.all() or not of_texts.any()):
            return np.full(len(self), of_texts.any())
        return of_texts.take(self.codes)


def text_of(cell: bytes) -> str:
    return cell.decode(errors="ignore").replace('""', '"')  # a long cell may end in half a letter


def mixed(numbers: Array) -> Array:
    """Spreads 64-bit numbers evenly, by the last steps of SplitMix64. It leaves 0 as it is."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return numbers


def _hashes(texts: Array) -> Array:
    count = -(-texts.itemsize // 8)
    words = np.ascontiguousarray(texts, f"S{8 * count}").view("<u8").reshape(-1, count)
    hashes: Array = words[:, -1]
    for word in words.T[-2::-1] if count > 1 else ():  # from the end, so that padding is nothing
        hashes = hashes * _SPREAD
        hashes ^= hashes >> np.uint64(32)
        hashes += word
    return hashes
