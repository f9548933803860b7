"""The one parser of tables: it finds the cells of thousands of lines at once."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedmq_shared.data.tables.formats.cells import BLOCK_ROWS, bytes_of, text_of
from fedmq_shared.tensors.packing import Array

MAX_CELL_BYTES = 256  # the rest of a longer cell is not read
_MAX_QUOTED_LINES, _SAMPLE = 20, 2**16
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
    reaches: Array
    """How many cells each row has up to the last that holds anything."""
    lines: Array
    has_open_quote: Array
    is_last_block: bool = True

    def __len__(self) -> int:
        return len(self.firsts)

    def __getitem__(self, rows: Array | slice) -> "Rows":
        of_each_row = ("firsts", "widths", "reaches", "lines", "has_open_quote")
        return replace(self, **{name: getattr(self, name)[rows] for name in of_each_row})

    def row(self, at: int) -> list[str]:
        cells = slice(self.firsts[at], self.firsts[at] + self.widths[at])
        spans = zip(self.starts[cells].tolist(), self.ends[cells].tolist(), strict=True)
        return [text_of(self.content[start:end]) for start, end in spans]

    def texts(self, place: int) -> Array:
        """The cell at this place in each row. It is empty in a row that ends before it."""
        cells = np.minimum(self.firsts + place, len(self.starts) - 1)
        starts = self.starts.take(cells)
        sizes = np.minimum(self.ends.take(cells) - starts, MAX_CELL_BYTES)
        sizes[self.widths <= place] = 0
        size = -(-int(sizes.max(initial=1)) // 8) * 8
        texts: Array = self._from_each_byte(size)[starts]
        bytes_of(texts)[:] *= np.tri(size + 1, size, -1, np.uint8).take(sizes, 0)
        return texts

    def having(self, text: str, place: int) -> Array:
        """The mask of the rows whose cell at this place begins with `text`."""
        starts = self.starts.take(self.firsts + place, mode="clip")
        start = text.encode()[:MAX_CELL_BYTES]
        return np.asarray(self._from_each_byte(len(start))[starts] == start)

    def _from_each_byte(self, size: int) -> Array:
        return np.ndarray(len(self.content) - size, f"S{size}", self.content, 0, (1,))


def in_blocks(text: str, separator: str, count: int = BLOCK_ROWS) -> Iterator[Rows]:
    """The rows of a text, about `count` at a time. The last part is never short."""
    size = count * _SAMPLE // (1 + text.count("\n", 0, _SAMPLE))
    start, lines_above = 0, 0
    while len(text) - start > 2 * size and (end := text.find("\n", start + size)) > 0:
        for _ in range(_MAX_QUOTED_LINES if text.find('"', start, end) >= 0 else 0):
            if text.count('"', start, end) % 2 == 0:
                break
            end = max(end, text.find("\n", end + 1))
        rows = parsed(text[start:end], separator)
        yield replace(rows, lines=rows.lines + lines_above, is_last_block=False)
        start = end + 1
        lines_above += int(np.count_nonzero(np.frombuffer(rows.content, "u1") == _NEWLINE))
    rows = parsed(text[start:], separator)
    yield replace(rows, lines=rows.lines + lines_above)


def parsed(text: str, separator: str) -> Rows:
    """The rows of a text. A quoted cell may hold separators and line ends."""
    if separator == " ":
        text = "\n".join(" ".join(line.split()) for line in text.split("\n"))
    content = text.encode(errors="replace") + b"\n".ljust(1 + MAX_CELL_BYTES, b"\0")
    codes = np.frombuffer(content, np.uint8)
    ends = np.flatnonzero((codes == _NEWLINE) | (codes == ord(separator)))
    starts, is_last = np.zeros_like(ends), codes.take(ends) == _NEWLINE
    np.add(ends[:-1], 1, out=starts[1:])
    line_ends = ends[is_last]
    _strip(content, starts, ends, separator)
    open_quotes: list[int] = []
    if '"' in text:
        is_inside, open_quotes = _quoted_ends(codes, starts, ends, line_ends)
        starts = starts[~np.roll(is_inside, 1)]
        ends, is_last = ends[~is_inside], is_last[~is_inside]
        is_quoted = (ends > starts + 1) & (codes[starts] == _QUOTE) & (codes[ends - 1] == _QUOTE)
        starts += is_quoted
        ends -= is_quoted
        _strip(content, starts, ends, "")
    stops = np.flatnonzero(is_last) + 1
    firsts = np.insert(stops[:-1], 0, 0)
    reaches = stops - firsts
    if (ends[stops - 1] == starts[stops - 1]).any():
        filled_up_to = np.where(ends > starts, np.arange(1, len(ends) + 1), 0)
        reaches = (np.maximum.reduceat(filled_up_to, firsts) - firsts).clip(0)
    lines = np.arange(1, len(firsts) + 1)
    if len(firsts) < len(line_ends):
        lines = np.searchsorted(line_ends, starts[firsts]) + 1
    has_open_quote = np.isin(lines, open_quotes, kind="sort")
    return Rows(content, starts, ends, firsts, stops - firsts, reaches, lines, has_open_quote)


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
