"""Reads `.npz` files that hold `x` and `y`, and optionally `classes`, `group` and `segment`."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from fedmq_shared.data.records import MAX_WHOLE_CLASSES, Coded, Records, check_size
from fedmq_shared.errors import InputError
from fedmq_shared.schema import MAX_CLASSES
from fedmq_shared.tensors.packing import Array, Tensors

_ALIASES = {"images": "x", "data": "x", "inputs": "x", "labels": "y", "targets": "y"}


def read_arrays(
    path: Path, label_kind: str | None, *, labelled: bool = True, labels_optional: bool = False
) -> Records:
    """Reads inputs and labels; Keras' `x_train` and `x_test` layout gives a test part."""
    arrays, tested = _load(path), None
    keys = "xy" if arrays.keys() & {"y_train", "y_test"} or not labels_optional else "x"
    if all(f"{k}_{part}" in arrays for k in keys for part in ("train", "test")):
        if any(arrays[f"{k}_train"].shape[1:] != arrays[f"{k}_test"].shape[1:] for k in keys):
            raise InputError(
                f"The train and test arrays in {path} differ in shape. Make them alike."
            )
        tested = np.repeat([False, True], [len(arrays["x_train"]), len(arrays["x_test"])])
        arrays |= {k: np.concatenate([arrays[f"{k}_train"], arrays[f"{k}_test"]]) for k in keys}
    labelled = labelled and ("y" in arrays or not labels_optional)
    if "x" not in arrays or (labelled and "y" not in arrays):
        raise InputError(f"{path} holds {', '.join(arrays)}. Name the inputs x and the labels y.")
    values = arrays["x"]
    if values.dtype.kind not in "biuf" or not values.size or not values.ndim:
        raise InputError(f"x in {path} is empty or not numbers. Save an array of inputs.")
    if values.dtype.kind == "f" and max(np.nanmax(values), -np.nanmin(values)) > np.float64(1e30):
        raise InputError(f"x in {path} holds infinite or absurdly large values. Remove them.")
    per_example = {}
    for name in arrays.keys() & {"y", "group", "segment"}:
        if arrays[name].shape not in ((len(values),), (len(values), 1)):
            raise InputError(
                f"{name} in {path} has shape {arrays[name].shape}. "
                f"Give it one value for each of the {len(values)} inputs."
            )
        per_example[name] = arrays[name].reshape(-1)
    return Records(
        str(path),
        "arrays",
        _channels_first(values),
        _labels(path, per_example["y"], arrays.get("classes"), label_kind) if labelled else None,
        groups=Coded.of_values(per_example["group"]) if "group" in per_example else None,
        blocks=np.unique(per_example["segment"], return_inverse=True)[1]
        if "segment" in per_example
        else None,
        for_testing=tested,
    )


def _load(path: Path) -> Tensors:
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(path, sum(entry.file_size for entry in archive.filelist), "Split it.")
        with np.load(path, allow_pickle=False) as file:
            return {_ALIASES.get(name.lower(), name.lower()): file[name] for name in file.files}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"Cannot read {path}: {error}. Save plain arrays, not objects, with numpy.savez."
        ) from None


def _channels_first(values: Array) -> Array:
    if values.ndim == 4 and values.shape[3] <= 4 < values.shape[1]:
        return values.transpose(0, 3, 1, 2)
    is_grey_image = values.ndim == 3 and values.dtype == np.uint8
    return values[:, None] if values.ndim == 1 or is_grey_image else values


def _labels(path: Path, labels: Array, names: Array | None, kind: str | None) -> Coded | Array:
    """Classes, or the numbers of a regression."""
    if labels.dtype.kind not in "iuf":
        return Coded.of_values(labels)
    if not (np.abs(labels.astype(np.float64)) < 1e30).all():
        raise InputError(f"y in {path} holds NaN or infinite values. Remove those examples.")
    whole = bool((labels == np.round(labels)).all())
    are_many = labels.dtype.kind == "f" and len(np.unique(labels)) > MAX_WHOLE_CLASSES
    if kind == "number" or (not kind and (not whole or (are_many and names is None))):
        return labels.astype(np.float64)
    if names is not None:
        if not whole or labels.min() < 0 or labels.max() >= names.size:
            raise InputError(f"y in {path} must index its {names.size} classes, counting from 0.")
        return Coded.of(labels.astype(int), names.astype(str).reshape(-1).tolist())
    if whole and labels.min() >= 0 and labels.max() < MAX_CLASSES:  # keep them as output indices
        return Coded(labels.astype(int), tuple(map(str, range(int(labels.max()) + 1))))
    return Coded.of_values(labels)
