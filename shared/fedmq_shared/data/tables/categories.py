"""A column of a few words as one-hot features: `wind` becomes `wind=N`, `wind=S` and so on."""

import numpy as np

from fedmq_shared.data.tables.grid import Grid
from fedmq_shared.data.tables.missing import Missing
from fedmq_shared.errors import InputError
from fedmq_shared.schema import column_key, in_order
from fedmq_shared.tensors.packing import Array

MAX_WORDS = 50


def one_hot(grid: Grid, column: str, missing: Missing) -> dict[str, Array]:
    """A column of 0 and 1 for each word. An empty cell is 0 in all of them."""
    cells = grid.cells[column]
    words = sorted(cells[~missing.among_names(cells)].distinct)
    spellings: dict[str, list[str]] = {}
    for word in words[: 10 * MAX_WORDS]:
        spellings.setdefault(column_key(word), []).append(word)
    if len(spellings) > MAX_WORDS:
        raise InputError(
            f"{grid.path}, column {column!r} holds neither numbers nor a category: it has over "
            f"{MAX_WORDS} different texts. Leave it out of --features."
        )
    for alike in spellings.values():
        if len(names := in_order(alike)) > 1:
            problem = f"is too like {names[0]!r} to be another word. Spell them alike, or apart."
            raise grid.fault(column, cells.where(names[1].__eq__), problem)
    return {
        alike[0]: cells.where(alike.__contains__).astype(np.float32) for alike in spellings.values()
    }
