"""A column of text, on which a test is made once for all the cells that are alike."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import msgspec
import numpy as np

from fedmq_shared.tensors.packing import Array

BLOCK_ROWS = 2**13
_SPREAD = np.uint64(0x9E3779B97F4A7C15)
_MAX_PACKED = 2**16
_FLOAT = r"(?ai)^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$"
_JSON_FLOAT = r"(?ai)^-?(0|[1-9]\d{0,17})(\.\d+)?(e[-+]?\d\d?)?$"


@dataclass(frozen=True)
class Cells:
    """The cells of one column, as codes into its texts, which are UTF-8."""

    texts: Array
    """No two are the same, unless there are so many that finding repeats would save nothing."""
    codes: Array

    @staticmethod
    def packed(texts: Array) -> "Cells":
        """As `np.unique` would give, but by a hash table, which is several times as fast."""
        for count in sorted({min(len(texts), 2 * _MAX_PACKED), len(texts)}):  # a sample comes first
            hashes = _hashes(texts[:count])
            in_order = np.sort(hashes)
            distinct = np.append(in_order[:1], in_order[1:][in_order[1:] != in_order[:-1]])
            if len(distinct) == len(texts) or len(distinct) > _MAX_PACKED:
                return Cells(texts, np.arange(len(texts), dtype=np.int32))
        bits = len(distinct).bit_length() + 4
        table, shift = np.zeros(2**bits, np.int32), np.uint64(64 - bits)
        table[distinct * _SPREAD >> shift] = np.arange(len(distinct))
        codes, rows = np.empty(len(texts), np.int32), np.empty(len(distinct), int)
        for block in blocks(len(texts)):
            own = hashes[block]
            found = table.take((own * _SPREAD >> shift).view(np.int64))
            collided = np.flatnonzero(distinct.take(found) != own)
            found[collided] = np.searchsorted(distinct, own[collided])
            codes[block], rows[found] = found, np.arange(block.start, block.stop)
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

    def __getitem__(self, rows: Array) -> Self:
        codes = self.codes[rows]
        is_used = np.bincount(codes, minlength=len(self.texts)) > 0
        new_codes = np.cumsum(is_used, dtype=np.int32) - 1
        return replace(self, texts=self.texts[is_used], codes=new_codes[codes])

    def at(self, row: int) -> str:
        return text_of(self.texts[self.codes[row]])

    @cached_property
    def distinct(self) -> list[str]:
        return list(map(text_of, self.texts.tolist()))

    def counts(self) -> Array:
        return np.bincount(self.codes, minlength=len(self.texts))

    def filled(self) -> Array:
        return self.of_cells(self.texts != b"")

    def hashes(self) -> Array:
        """A number for each cell that follows from its text alone, and is 0 if it is empty."""
        return self.of_cells(_hashes(self.texts))

    def mapped(self, change: Callable[[str], str]) -> "Cells":
        changed = Cells.of(map(change, self.distinct))
        return Cells(changed.texts, changed.codes.take(self.codes))

    def where(self, test: Callable[[str], object]) -> Array:
        """The mask of the cells that pass the test."""
        return self.of_cells(np.fromiter(map(test, self.distinct), bool, len(self.texts)))

    def looks_like(self, pattern: str) -> Array:
        """The mask of the cells whose shape has a match of `pattern`."""
        return self.of_cells(self.shapes.where(re.compile(pattern).search))

    @cached_property
    def shapes(self) -> "Cells":
        """Each of `texts` with 1 for every digit but a leading 0. A column has few shapes."""
        shapes = self.texts.copy()
        for block in blocks(len(shapes)):
            codes = bytes_of(shapes[block])
            digits = codes - ord("0")
            is_changed = digits < 10
            for place in range(min(2, shapes.itemsize)):
                is_changed[:, place] &= digits[:, place] != 0
            codes -= (digits - 1) * is_changed.view(np.uint8)
        return Cells.packed(shapes)

    @cached_property
    def floats(self) -> Array:
        """The cells that are numbers as a program writes them, with NaN for the others."""
        is_json, is_float = (self.shapes.where(re.compile(p).search) for p in (_JSON_FLOAT, _FLOAT))
        values = np.full(len(self.texts), np.nan)
        values[is_float & ~is_json] = list(map(float, self.texts[is_float & ~is_json]))
        for block in blocks(len(values)):  # msgspec is three times as fast as `float`
            padded = self.texts[block][is_json[block]].astype(f"S{self.texts.itemsize + 1}")
            lines = np.maximum(bytes_of(padded), ord("\n")).data
            values[block][is_json[block]] = msgspec.json.Decoder(float).decode_lines(lines)
        return self.of_cells(values)

    def of_cells(self, of_texts: Array) -> Array:
        """A value for each cell, from one for each of `texts`."""
        if of_texts.dtype == bool and (of_texts.all() or not of_texts.any()):
            return np.full(len(self), of_texts.any())
        return of_texts.take(self.codes)


def blocks(count: int) -> list[slice]:
    """So many rows, in parts that fit the processor's cache."""
    return [slice(at, min(at + BLOCK_ROWS, count)) for at in range(0, count, BLOCK_ROWS)]


def bytes_of(texts: Array) -> Array:
    """A view with a row of bytes for each text."""
    return texts.view(np.uint8).reshape(-1, texts.itemsize)


def text_of(cell: bytes) -> str:
    return cell.decode(errors="ignore").replace('""', '"')  # a long cell may end in half a letter


def _hashes(texts: Array) -> Array:
    count = -(-texts.itemsize // 8)
    words = np.ascontiguousarray(texts, f"S{8 * count}").view("<u8").reshape(-1, count)
    hashes: Array = words[:, -1]
    for word in words.T[-2::-1]:  # from the end, so that padding is nothing
        hashes = hashes * _SPREAD
        hashes ^= hashes >> np.uint64(32)
        hashes += word
    return hashes


def ranks(codes: Array) -> Array:
    """For each row, how many rows above it have its code."""
    order = np.argsort(codes, kind="stable")
    above = np.empty_like(order)
    above[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return above
