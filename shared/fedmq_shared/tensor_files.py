"""safetensors files that carry a format version and a hash of their content."""

from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from fedmq_shared.errors import InputError
from fedmq_shared.files import replacing
from fedmq_shared.tensors import Tensors, raw_bytes
from fedmq_shared.wire import digest_of

FORMAT = 1


def write(path: Path, arrays: Tensors, *, durable: bool = True, new: bool = False) -> str:
    """Returns the content's digest."""
    digest = _digest(arrays)
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with replacing(path, durable=durable, new=new) as file:
        file.write(safetensors.numpy.save(contiguous, {"format": str(FORMAT), "digest": digest}))
    return digest


def read(path: Path, digest: str | None = None) -> Tensors | None:
    """None if the file is missing or damaged, or is not the one with this digest."""
    try:
        with safe_open(path, "numpy") as file:
            facts, names = file.metadata() or {}, file.keys()
            arrays = {name: file.get_tensor(name).copy() for name in names}
    except (SafetensorError, OSError):
        return None
    if facts.get("format", "").isdigit() and int(facts["format"]) > FORMAT:
        raise InputError(f"{path} is from a later release. Upgrade fedmq to open it.")
    return (
        arrays if _digest(arrays) == (facts.get("digest") if digest is None else digest) else None
    )


def _digest(arrays: Tensors) -> str:
    names = sorted(arrays)
    return digest_of(repr(names).encode(), *(raw_bytes(arrays[name]) for name in names)).hex()
