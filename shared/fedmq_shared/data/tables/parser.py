"""The one parser of tables: it finds the cells of all lines at once."""

from dataclasses import dataclass

import numpy as np

from fedmq_shared.data.tables.cells import Cells, text_of
from fedmq_shared.tensors.packing import Array

MAX_CELL_BYTES = 256  # the rest of a longer cell is not read
_MAX_QUOTED_LINES = 20
_NEWLINE, _QUOTE = b'\n"'


@dataclass(frozen=True)
class Rows:
    """Where each cell lies in a text, and which cells make each row."""

    content: bytes
    starts: Array
    ends: Array
    firsts: Array
    """The number of each row's first cell."""
    widths: Array
    filled: Array
    """How many of each row's cells hold anything."""
    lines: Array
    has_open_quote: Array

    def row(self, at: int) -> list[str]:
        cells = slice(self.firsts[at], self.firsts[at] + self.widths[at])
        spans = zip(self.starts[cells].tolist(), self.ends[cells].tolist(), strict=True)
        return [text_of(self.content[start:end]) for start, end in spans]

    def column(self, place: int, rows: Array) -> Cells:
        """The cell at this place in each of the rows. It is empty in a row that ends before it."""
        cells = np.minimum(self.firsts[rows] + place, len(self.starts) - 1)
        starts = self.starts[cells]
        sizes = np.where(place < self.widths[rows], self.ends[cells] - starts, 0)
        size = min(8 + sizes.max(initial=0) // 8 * 8, MAX_CELL_BYTES)
        from_each_byte = np.ndarray(len(self.content) - size, f"S{size}", self.content, 0, (1,))
        texts = from_each_byte[starts]
        masks = (255 * np.tri(size + 1, size, -1, np.uint8)).view(np.uint64)
        texts.view(np.uint64).reshape(-1, size // 8)[:] &= masks[sizes.clip(max=size)]
        return Cells.packed(texts)


def parsed(text: str, separator: str) -> Rows:
    """The rows of a text. A quoted cell may hold separators and line ends."""
    content = text.encode(errors="replace") + b"\n" + bytes(MAX_CELL_BYTES)
    codes = np.frombuffer(content, np.uint8)
    ends = np.flatnonzero((codes == ord(separator)) | (codes == _NEWLINE)).astype(np.int32)
    is_last = codes[ends] == _NEWLINE
    line_ends, starts = ends[is_last], np.insert(ends[:-1] + 1, 0, 0)
    _strip(content, starts, ends, separator)
    open_quotes: list[int] = []
    if '"' in text:
        is_inside, open_quotes = _quoted_ends(codes, starts, ends, line_ends)
        starts, ends, is_last = (
            starts[~np.roll(is_inside, 1)],
            ends[~is_inside],
            is_last[~is_inside],
        )
        is_quoted = (ends > starts + 1) & (codes[starts] == _QUOTE) & (codes[ends - 1] == _QUOTE)
        starts += is_quoted
        ends -= is_quoted
        _strip(content, starts, ends, "")
    stops = np.flatnonzero(is_last) + 1
    firsts = np.insert(stops[:-1], 0, 0)
    filled = np.add.reduceat(ends > starts, firsts, dtype=np.int32)
    lines = np.searchsorted(line_ends, starts[firsts]) + 1
    has_open_quote = np.isin(lines, open_quotes)
    return Rows(content, starts, ends, firsts, stops - firsts, filled, lines, has_open_quote)


def _strip(content: bytes, starts: Array, ends: Array, separator: str) -> None:
    """Moves the bounds of each cell past white space."""
    codes = np.frombuffer(content, np.uint8)
    spaces = [space for space in b" \t" if chr(space) != separator and space in content]
    is_space = np.isin(np.arange(256), spaces)
    for bounds, inward, step in ((starts, 0, 1), (ends, -1, -1)) if spaces else ():
        padded = np.flatnonzero(is_space[codes[bounds + inward]])
        while len(padded := padded[starts[padded] < ends[padded]]):
            bounds[padded] += step
            padded = padded[is_space[codes[bounds[padded] + inward]]]


def _quoted_ends(
    codes: Array, starts: Array, ends: Array, line_ends: Array
) -> tuple[Array, list[int]]:
    """The mask of the `ends` that lie within quotes, and the lines whose quote never closes."""
    odd = np.flatnonzero(np.logical_xor.reduceat(codes == _QUOTE, starts) & (ends > starts))
    lines = (np.searchsorted(line_ends, starts[odd]) + 1).tolist()
    opens, closes = ((codes[at] == _QUOTE).tolist() for at in (starts[odd], ends[odd] - 1))
    is_inside, open_quotes, closed = np.zeros(len(ends), bool), [], -1
    for at, line in enumerate(lines):
        if not opens[at] or at == closed:
            continue
        if at + 1 < len(odd) and closes[at + 1] and lines[at + 1] <= line + _MAX_QUOTED_LINES:
            is_inside[odd[at] : odd[at + 1]], closed = True, at + 1
        else:
            open_quotes.append(line)
    return is_inside, open_quotes
