"""What a device learned in earlier runs, which it keeps in `earlier/RUN/` in its folder.

A file is copied there before it is removed or replaced. A model's weights are written last and
removed first, so wherever they lie, the files that describe them are whole and of the same run.
"""

import filecmp
import logging
from pathlib import Path

import numpy as np

from fedmq_shared.model_files import DESCRIBING_FILES, MODEL_FILE, remove_model, run_of_model
from fedmq_shared.protocol.binary import digest_of
from fedmq_shared.storage.durable import copy_file, remove
from fedmq_shared.storage.tensor_files import read_tensors

log = logging.getLogger("fedmq.client")

_LAYERS_FILE = "personal.safetensors"
_EARLIER = "earlier"


def folder_of(run: bytes, folder: Path) -> Path:
    """Where a client's `folder` keeps the files of an earlier run."""
    return folder / _EARLIER / run.hex()


def set_aside(folder: Path, run: bytes) -> None:
    """Copy the model, and move the local layers, of any other run than this one."""
    if (folder / MODEL_FILE).exists() and run_of_model(folder) != run and not _has_copy(folder):
        _copy_model(folder, folder_of(run_of_model(folder) or _presumed_run(folder), folder))
    layers = read_tensors(folder / _LAYERS_FILE)
    if layers and (their_run := layers["run"].tobytes()) != run:
        copy_file(folder / _LAYERS_FILE, folder_of(their_run, folder) / _LAYERS_FILE)
        remove(folder / _LAYERS_FILE)


def _has_copy(folder: Path) -> bool:
    copies = folder.glob(f"{_EARLIER}/*/{MODEL_FILE}")
    return any(filecmp.cmp(folder / MODEL_FILE, copy, shallow=False) for copy in copies)


def _copy_model(folder: Path, target: Path) -> None:
    remove_model(target)  # an older one of the same run, which has since gone on
    for name in (*DESCRIBING_FILES, MODEL_FILE):
        if (folder / name).exists():
            copy_file(folder / name, target / name)
    log.info("The last run's model is kept in %s.", target)


def _presumed_run(folder: Path) -> bytes:
    """For a model that does not name its run: that of the local layers in it, or else its hash."""
    model = read_tensors(folder / MODEL_FILE) or {}
    layers = read_tensors(folder / _LAYERS_FILE) or {}
    run = layers.pop("run", None)
    holds_them = all(
        np.array_equal(values, model.get(name.removeprefix("own/"), ()))
        for name, values in layers.items()
    )
    if run is not None and holds_them:
        return run.tobytes()
    return digest_of((folder / MODEL_FILE).read_bytes())
