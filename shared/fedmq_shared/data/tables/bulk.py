"""Splits a large, clean file at the speed of polars. No other module imports polars."""

from functools import cached_property

import numpy as np
import polars as pl

from fedmq_shared.data.tables.cells import Cells
from fedmq_shared.data.tables.rows import SPACE, Row, Rows
from fedmq_shared.tensors.packing import Array

_HEAD_ROWS, _BLOCK_BYTES = 20_000, 2**16


class _SeriesCells(Cells):
    """Cells that stay in polars until their texts are needed, as plain numbers' never are."""

    def __init__(self, series: pl.Series) -> None:
        self._series = series

    @cached_property
    def _coded(self) -> tuple[list[str], Array]:  # type: ignore[override]
        series, head = self._series, self._series.head(_HEAD_ROWS)
        if head.n_unique() > 0.9 * len(head):  # looking for repeats would cost more than it saves
            return series.to_list(), np.arange(len(series), dtype=np.int32)
        texts = series.unique(maintain_order=True)
        return texts.to_list(), series.cast(pl.Enum(texts)).to_physical().cast(pl.Int32).to_numpy()

    def __len__(self) -> int:
        return len(self._series)

    def take(self, rows: Array) -> Cells:
        return _SeriesCells(self._series.gather(rows))

    @cached_property
    def floats(self) -> Array:
        return self._series.cast(pl.Float64, strict=False).to_numpy()


def clean_columns(source: Rows, first: Row, header: list[str], count: int) -> list[Cells] | None:
    """The first `count` columns, or None unless each line from `first` on is one plain row."""
    separator, width = source.separator or " ", len(first[1])
    if separator == " " or not separator.isascii() or width < max(2, count):
        return None
    text, start, end = source.text, 0, len(source.text)
    for _ in range(first[0] - 1):
        start = text.index("\n", start) + 1
    while text[end - 1] == "\n":
        end -= 1
    body = text[start:end].encode()
    schema = dict.fromkeys(map(str, range(width)), pl.String)
    try:
        raw = pl.read_csv(body, has_header=False, separator=separator, schema=schema).fill_null("")
    except pl.exceptions.PolarsError:
        return None
    separators, breaks = _count(body, separator), _count(body, "\n")
    if b'"' in body:
        if raw.select(pl.any_horizontal(pl.all().str.contains('"', literal=True)).any()).item():
            return None
        separators -= sum(int(c.str.count_matches(separator, literal=True).sum()) for c in raw)
    if (len(raw), separators) != (breaks + 1, len(raw) * (width - 1)):
        return None
    cells = raw.select(pl.all().str.strip_chars(SPACE)) if _is_padded(body, separator) else raw
    headings = [pl.nth(at) == name.strip(SPACE) for at, name in enumerate(header[1:width], 1)]
    is_unusual = pl.any_horizontal(
        pl.first().str.starts_with("#"),
        pl.all_horizontal(pl.all() == ""),
        pl.all_horizontal(headings or [False]),
        *(pl.nth(at) != "" for at in range(count, width)),
    )
    if cells.select(is_unusual.any()).item():
        return None
    return [_SeriesCells(series) for series in cells.get_columns()[:count]]


def _count(body: bytes, character: str) -> int:
    """As `bytes.count`, and several times as fast. Blocks spare a mask as large as the file."""
    blocks = np.array_split(np.frombuffer(body, np.uint8), 1 + len(body) // _BLOCK_BYTES)
    return sum(int(np.count_nonzero(block == ord(character))) for block in blocks)


def _is_padded(body: bytes, separator: str) -> bool:
    """Whether any cell may begin or end with white space."""
    if not body.isascii() or (separator != "\t" and b"\t" in body):
        return True
    if b" " not in body:
        return False
    codes = np.frombuffer(body, np.uint8)
    spaces = np.flatnonzero(codes == ord(" "))
    neighbours = codes.take([spaces - 1, spaces + 1], mode="clip")
    return bool(np.isin(neighbours, list(f'{separator}\n" '.encode())).any())
