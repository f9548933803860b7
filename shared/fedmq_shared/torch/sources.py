"""The forms in which users hold data, each turned into items that are read by number."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from fedmq_shared.torch.items import snapshot, split_item
from fedmq_shared.torch.nested import map_leaves
from fedmq_shared.torch.notices import warn_once
from fedmq_shared.torch.process import all_seeded

MAX_STREAM_ITEMS = 250_000
MAX_STREAM_BYTES = 2**31


class Source(NamedTuple):
    """Items with a length and an index, and the DataLoader's own `collate_fn`, if any."""

    items: Any
    collate: Callable[[list[Any]], Any] | None = None


def source_of(data: Any) -> Source:
    """The items of `data`. An unknown form raises ValueError or TypeError, with the fix."""
    if isinstance(data, torch_data.DataLoader):
        return _from_loader(data)
    if isinstance(data, str | bytes) or hasattr(data, "__fspath__"):
        raise TypeError("it is a path. Load the file first, or use the command line's --dataset")
    if isinstance(data, Mapping) and all(isinstance(key, str) for key in data):
        if "train" in data:
            raise TypeError("it holds several splits. Pass one, such as data['train']")
        rows = _from_columns(list(data.values()))
        return Source([dict(zip(data, rows[row], strict=True)) for row in range(len(rows))])
    if _is_columns(data):
        return Source(_from_columns(data))
    if hasattr(data, "to_numpy"):
        raise TypeError("it is a data frame. Pass its inputs and labels apart, as (X, y)")
    is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if is_indexed and not isinstance(data, torch_data.IterableDataset):
        return Source(data)
    if isinstance(data, Iterable):
        return Source(_read_stream(data))
    raise TypeError("it has no length. Pass a Dataset, a DataLoader, an iterable or (X, y)")


def rows_at_once(items: Any, rows: list[int]) -> tuple[Tensor, ...] | None:
    """A batch of a plain TensorDataset, cut out in one step. None for any other data."""
    while type(items) is torch_data.Subset:
        items, rows = items.dataset, [int(items.indices[row]) for row in rows]
    if type(items) is not torch_data.TensorDataset:
        return None
    index = torch.tensor(rows)
    return tuple(tensor[index].contiguous() for tensor in items.tensors)


def row_keys(items: Any) -> list[Hashable]:
    """A key for each item, which is the same wherever one row of the user's data comes again."""
    if isinstance(items, torch_data.Subset):
        keys = row_keys(items.dataset)
        return [keys[int(index)] for index in items.indices]
    if isinstance(items, torch_data.ConcatDataset):
        return [key for part in items.datasets for key in row_keys(part)]
    if isinstance(items, torch_data.TensorDataset) and all(map(_is_dense, items.tensors)):
        inputs = items.tensors[:-1] or items.tensors
        return list(zip(*map(_row_addresses, inputs), strict=True))
    if type(items) in (list, tuple):
        return list(map(_item_address, items))
    return [(id(items), index) for index in range(len(items))]


def _row_addresses(tensor: Tensor) -> list[int]:
    """Where each row begins in memory, which is the same in every slice of a tensor."""
    start, step = tensor.data_ptr(), tensor.stride(0) * tensor.element_size()
    return [start + row * step for row in range(len(tensor))]


def _item_address(item: Any) -> Hashable:
    inputs = split_item(item)[0]
    if _is_dense(inputs):
        return (inputs.data_ptr(),)
    return (inputs.ctypes.data,) if isinstance(inputs, np.ndarray) else id(item)


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _from_loader(loader: "torch_data.DataLoader[Any]") -> Source:
    if loader.batch_sampler is None:
        raise ValueError("its DataLoader has batch_size=None. Pass single examples, not batches")
    warn_once("Of a DataLoader, fedmq uses the examples and collate_fn, and the run's batch_size.")
    items = source_of(loader.dataset).items
    sampler = getattr(loader.batch_sampler, "sampler", None)
    takes_all = type(sampler) in (torch_data.SequentialSampler, torch_data.RandomSampler)
    if not takes_all and not isinstance(loader.dataset, torch_data.IterableDataset):
        # A sampler often holds a device's share of a common data set.
        is_subset = isinstance(sampler, torch_data.SubsetRandomSampler)
        batches: Any = [sampler] if is_subset else loader.batch_sampler
        with all_seeded(0):  # a resumed run must draw the same share
            rows = sorted(int(row) for batch in batches for row in batch)
        items = torch_data.Subset(items, rows)
    is_default = loader.collate_fn is torch_data.default_collate
    return Source(items, None if is_default else loader.collate_fn)


def _is_columns(data: Any) -> bool:
    """Whether `data` is (X, y) or the like, and not a sequence of items."""
    if type(data) is not tuple and not (type(data) is list and len(data) == 2):
        return False
    are_columns = all(isinstance(part, list) or getattr(part, "shape", ()) for part in data)
    return bool(data) and are_columns and any(len(part) != 2 for part in data)


def _from_columns(columns: Any) -> Any:
    if len(sizes := {len(column) for column in columns}) > 1:
        raise ValueError(f"its parts have {min(sizes)} and {max(sizes)} rows. Give each as many")
    columns = [part.to_numpy() if hasattr(part, "to_numpy") else part for part in columns]
    columns = [
        torch.from_numpy(np.require(part, requirements=["C", "W"]))
        if isinstance(part, np.ndarray) and part.dtype.kind in "biufc"
        else part
        for part in columns
    ]
    if all(isinstance(part, Tensor) for part in columns):
        return torch_data.TensorDataset(*columns)
    return list(zip(*columns, strict=True))


def _read_stream(stream: Iterable[Any]) -> list[Any]:
    items: list[Any] = []
    size = 0

    def count(leaf: object) -> None:
        nonlocal size
        size += getattr(leaf, "nbytes", 0)

    for item in stream:
        items.append(snapshot(item))
        map_leaves(count, item)
        if len(items) > MAX_STREAM_ITEMS or size > MAX_STREAM_BYTES:
            raise ValueError(
                f"it gives over {MAX_STREAM_ITEMS:,} items or {MAX_STREAM_BYTES // 2**30} GiB, "
                "and an iterable is held in memory. Cut it short with itertools.islice, or make "
                "it a Dataset with __len__ and __getitem__"
            )
    return items
