"""The model on disk: a checkpoint now and then, and a small file for each step since.

Two checkpoints are kept, so that the steps after the older one can stand in for the newer. Those
steps also rebuild the recent history that screening needs.
"""

import logging
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedmq_aggregator.model.global_model import GlobalModel, Step
from fedmq_aggregator.model.history import STEPS_KEPT
from fedmq_shared.compression.entropy import pack_patch, unpack_patch
from fedmq_shared.compression.patch import Patch
from fedmq_shared.errors import InputError
from fedmq_shared.storage.tensor_files import read_tensors, write_tensors
from fedmq_shared.tensors.packing import Tensors

log = logging.getLogger("fedmq")

MAX_STEPS = 100
STEP_BYTES_PER_CHECKPOINT_BYTE = 4

_NAME = re.compile(r"(\d{9,})-(checkpoint|step)\.safetensors(\.part)?")


def _name(kind: str, version: int) -> str:
    return f"{version:09}-{kind}.safetensors"


def _version(name: str) -> int:
    """The version in a file's name. Raises `ValueError` if the name is not one of ours."""
    if match := _NAME.fullmatch(name):
        return int(match[1])
    raise ValueError(f"{name!r} is not a checkpoint or a step")


class Checkpoints:
    """The checkpoints folder. Files of other names in it are the user's, and are left alone.

    `digests` lists the files that count; the caller commits it along with the round.
    """

    def __init__(self, folder: Path, digests: Mapping[str, str], *, durable: bool) -> None:
        self.digests = {name: digests[name] for name in sorted(digests, key=_version)}
        self._folder = folder
        self._durable = durable
        self._step_bytes = 0
        folder.mkdir(exist_ok=True)

    def has_progress(self) -> bool:
        """Whether any file, listed or not, is past version 0."""
        return any(_version(path.name) for path in self._our_files())

    def write_step(self, model: GlobalModel, step: Step) -> None:
        self._step_bytes += self._write(_name("step", model.version), _arrays_of(step))
        checkpoint_bytes = 4 * model.layout.dense_bytes
        steps = model.version - self._checkpoints()[-1]
        heavy = self._step_bytes >= STEP_BYTES_PER_CHECKPOINT_BYTE * checkpoint_bytes
        if steps >= (min(STEPS_KEPT, MAX_STEPS) if heavy else MAX_STEPS):
            self.write_checkpoint(model)

    def write_checkpoint(self, model: GlobalModel) -> None:
        self._write(_name("checkpoint", model.version), model.checkpoint())
        self._step_bytes = 0
        oldest = _name("checkpoint", self._checkpoints()[-2:][0])
        self.digests = {name: digest for name, digest in self.digests.items() if name >= oldest}

    def prune(self) -> None:
        """Remove the files that no longer count. Call it after a commit."""
        for path in self._our_files():
            if path.name not in self.digests:
                path.unlink()

    def restore(self, model: GlobalModel, version: int) -> None:
        """Bring the model as near to `version` as intact files allow."""
        reached = -1
        for start in self._checkpoints():
            if start > reached and (arrays := self._read(_name("checkpoint", start))):
                model.restore(start, arrays)
                while model.version < version and (step := self._read_step(model)):
                    model.replay(step)
                reached = model.version
        if reached < 0:
            raise InputError(
                f"Every checkpoint in {self._folder} is damaged or missing. "
                "Restore the folder from a copy, or choose another --out."
            )

    def _read_step(self, model: GlobalModel) -> Step | None:
        arrays = self._read(_name("step", model.version + 1))
        return _step_from(arrays, model.layout.size) if arrays else None

    def _our_files(self) -> list[Path]:
        return [path for path in self._folder.iterdir() if _NAME.fullmatch(path.name)]

    def _checkpoints(self) -> list[int]:
        return sorted(_version(name) for name in self.digests if "checkpoint" in name)

    def _write(self, name: str, arrays: Tensors) -> int:
        self.digests[name] = write_tensors(
            self._folder / name, arrays, durable=self._durable, new=name not in self.digests
        )
        return sum(array.nbytes for array in arrays.values())

    def _read(self, name: str) -> Tensors | None:
        arrays = read_tensors(self._folder / name, self.digests.get(name, ""))
        if arrays is None:
            log.warning("%s is damaged or missing.", self._folder / name)
        return arrays


def _arrays_of(step: Step) -> Tensors:
    arrays = {f"extra/{name}": values for name, values in step.buffers.items()}
    arrays["rates"] = np.array([step.momentum, step.average_decay])
    arrays["mean_update"] = step.update
    if step.patch is not None and step.patch.factors:
        arrays["patch"] = np.frombuffer(pack_patch(step.patch), np.uint8)
    elif step.patch is not None:
        arrays["patch_indices"] = step.patch.indices.astype(np.uint32)
        arrays["patch_levels"] = step.patch.levels
        arrays["patch_exponent"] = np.array([step.patch.exponent])
        touched = np.flatnonzero(step.update != 0)
        if 2 * len(touched) < len(step.update):
            arrays["touched"] = touched.astype(np.uint32)
            arrays["mean_update"] = step.update[touched]
    return arrays


def _step_from(arrays: Tensors, size: int) -> Step:
    mean_update = np.zeros(size, np.float32)
    mean_update[arrays.get("touched", slice(None))] = arrays["mean_update"]
    buffers = {k.removeprefix("extra/"): v for k, v in arrays.items() if k.startswith("extra/")}
    patch = unpack_patch(arrays["patch"].tobytes(), size) if "patch" in arrays else None
    if "patch_levels" in arrays:
        exponent = int(arrays["patch_exponent"][0])
        patch = Patch(arrays["patch_indices"].astype(np.intp), arrays["patch_levels"], exponent)
    momentum, decay = arrays["rates"].tolist()
    return Step(mean_update, buffers, momentum, decay, patch)
