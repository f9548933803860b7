"""Batches in which no example changes how another is read."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedmq_shared.dataset import ArrayDataset, Dataset
from fedmq_shared.tensors.packing import Array
from fedmq_shared.torch.nested import map_leaves


class Batch(NamedTuple):
    """Examples of one shape."""

    inputs: Any
    labels: Any
    size: int


def unpadded(
    data: Dataset, read: Callable[[Array], tuple[Any, Any]], rows: Array
) -> Iterator[Batch]:
    """These rows in batches. Padding or a `collate` would let one example change the rest.

    So a user's examples are read one by one, and only those of the same shapes are stacked.
    """
    if isinstance(data, ArrayDataset) and len(rows):
        yield Batch(*read(rows), len(rows))
        return
    alike = defaultdict(list)
    for example in map(read, rows[:, None]):
        leaves = _leaves(example)
        if all(isinstance(leaf, Tensor) and leaf.shape[:1] == (1,) for leaf in leaves):
            alike[repr(map_leaves(lambda leaf: (leaf.shape, leaf.dtype), example))].append(example)
        else:
            yield Batch(*example, 1)
    yield from map(_stacked, alike.values())


def _stacked(examples: list[tuple[Any, Any]]) -> Batch:
    columns = zip(*map(_leaves, examples), strict=True)
    inputs, labels = map_leaves(lambda _: torch.cat(next(columns)), examples[0])
    return Batch(inputs, labels, len(examples))


def _leaves(example: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, example)
    return found
