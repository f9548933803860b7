"""Arrays in safetensors files, with a digest that shows damage."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from fedmq_shared.errors import InputError
from fedmq_shared.protocol.binary import digest_of
from fedmq_shared.storage.durable import replacing
from fedmq_shared.tensors.packing import Tensors, raw_bytes

FORMAT = 1
"""The format version of tensor files."""


def write_tensors(
    path: Path,
    arrays: Tensors,
    *,
    durable: bool = True,
    new: bool = False,
    notes: Mapping[str, str] | None = None,
) -> str:
    """Save arrays as safetensors, with a digest of their content. Returns the digest."""
    digest = _digest(arrays)
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {"format": str(FORMAT), "digest": digest, **(notes or {})}
    with replacing(path, durable=durable, new=new) as file:
        file.write(safetensors.numpy.save(contiguous, metadata))
    return digest


def read_notes(path: Path) -> Mapping[str, str]:
    """The metadata of a tensor file, which is empty if the file is missing or damaged."""
    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except (SafetensorError, OSError):
        return {}


def read_tensors(path: Path, digest: str | None = None) -> Tensors | None:
    """Load arrays, or None if the file is missing, is damaged, or has another `digest`."""
    try:
        with safe_open(path, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            arrays = {name: file.get_tensor(name).copy() for name in names}
    except (SafetensorError, OSError):
        return None
    if metadata.get("format", "").isdigit() and int(metadata["format"]) > FORMAT:
        raise InputError(f"{path} is from a later release. Upgrade fedmq to open it.")
    expected = metadata.get("digest") if digest is None else digest
    return arrays if _digest(arrays) == expected else None


def _digest(arrays: Tensors) -> str:
    names = sorted(arrays)
    return digest_of(repr(names).encode(), *(raw_bytes(arrays[name]) for name in names)).hex()
