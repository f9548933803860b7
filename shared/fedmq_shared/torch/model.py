"""A user's `nn.Module`, unedited, behind the federation's flat view of its weights."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import Module as Module  # for annotations where PyTorch is not imported

from fedmq_shared.dataset import Dataset
from fedmq_shared.errors import InputError
from fedmq_shared.tensors.layout import Layout, Weights
from fedmq_shared.tensors.packing import Array, Tensors
from fedmq_shared.torch.building import build
from fedmq_shared.torch.datasets import read_batch
from fedmq_shared.torch.nested import describe, main_output, map_leaves
from fedmq_shared.torch.notices import warn_once
from fedmq_shared.torch.process import all_seeded
from fedmq_shared.torch.state import as_real, distinct_state, slot_of, storable, to_numpy
from fedmq_shared.torch.task import Task


class TorchModel:
    """A task's module and loss, with its weights read and loaded as one vector.

    The model is tried on `sample`, which also gives lazy layers their shapes and weights.
    """

    def __init__(self, task: Task, seed: int, device: str, sample: Dataset | None) -> None:
        self.task = task
        self.device = _checked_device(device)
        self._class_axis: int | None = None
        self._is_scorable = True
        with all_seeded(seed):
            self.module = build(task.model, seed).to(self.device)
            self._call = _Caller(self.module)
            floats = (p.dtype for p in self.module.parameters() if p.is_floating_point())
            self._dtype = next(floats, torch.float32)
            if sample is None:
                _size_weight_observers(self.module)
            else:
                self.try_on(sample)
        self._tensors = distinct_state(self.module)
        self.layout = Layout(slot_of(name, tensor) for name, tensor in self._tensors.items())
        self.trained = [self._tensors[name] for name in self.layout.spans]
        if not self.layout.size:
            raise InputError("The model has nothing to train. Unfreeze at least one parameter.")

    def read(self) -> Weights:
        return Weights(self.flatten(self.trained), self.copies("buffer"), self.copies("frozen"))

    def copies(self, part: str) -> Tensors:
        """Copies of the tensors of one part of the layout."""
        names = self.layout.names_in(part)
        return {name: to_numpy(storable(self._tensors[name])).copy() for name in names}

    def flatten(self, tensors: Iterable[Tensor]) -> Array:
        """One vector from a tensor for each trained parameter."""
        vector = np.empty(self.layout.size, np.float32)
        for view, tensor in zip(self.layout.split(vector).values(), tensors, strict=True):
            view[...] = to_numpy(as_real(tensor))
        return vector

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        for name, values in self.layout.tensors_of(weights).items():
            storable(self._tensors[name]).copy_(torch.from_numpy(values))

    def place_inputs(self, inputs: Any) -> Any:
        """Move inputs to the model's device, and floats to its precision."""
        return map_leaves(self._place_input, inputs)

    def place_labels(self, labels: Any) -> Any:
        return map_leaves(self._place, labels)

    def outputs(self, inputs: Any) -> Any:
        """Run the model. A task's own loss gets all of its outputs, and ours the main one."""
        outputs = self._call(self.place_inputs(inputs))
        is_kept_whole = self.task.loss and not isinstance(outputs, Tensor)
        return outputs if is_kept_whole else main_output(outputs)

    def classifies(self, data: Dataset) -> bool:
        """Whether the outputs for `data` are known to be logits, one row for each example."""
        return self.task.loss is None and data.has_class_labels and data.labels.ndim == 1

    def loss(self, outputs: Any, labels: Any) -> Tensor:
        labels = self.place_labels(labels)
        if self.task.loss is not None:
            return self.task.loss(outputs, labels)
        if not isinstance(labels, Tensor):
            raise TypeError("a label is not one tensor, so Task needs a loss.")
        if labels.is_floating_point():
            return nn.functional.mse_loss(outputs.reshape(labels.shape), labels)
        if outputs.ndim == labels.ndim > 1:
            labels = labels.squeeze(1)
        elif outputs.ndim > 2:
            outputs = outputs.movedim(self.class_axis(outputs, labels), 1)
        return nn.functional.cross_entropy(outputs, labels)

    def class_axis(self, outputs: Tensor, labels: Tensor) -> int:
        """The axis of the logits: 1, as in PyTorch's losses, or on the last."""
        if outputs.ndim < 3:
            return -1
        fits_last, fits_first = outputs[..., 0].shape, outputs[:, 0].shape
        if fits_last != fits_first:  # remembered, since a padded batch may be square by chance
            self._class_axis = -1 if fits_last == labels.shape else 1
        return self._class_axis or 1

    @torch.no_grad()
    def check_fits(self, data: Dataset) -> None:
        """Refuse data on which the model or its loss fails."""
        self.module.eval()
        for rows in data.trial_rows():
            inputs, labels = read_batch(data, rows)
            try:
                outputs = self.outputs(inputs)
                float(self.loss(outputs, labels))
            except Exception as error:  # it is the user's code, and may raise anything
                raise InputError(self._misfit(data, inputs, labels, error)) from error
        is_dense = self.task.loss is None and outputs.ndim > 2 and outputs.ndim > labels.ndim
        if is_dense and not labels.is_floating_point() and self._class_axis is None:
            warn_once(
                f"Outputs of shape {describe(outputs)} may hold the classes first or last. They "
                "are taken to come first; if they come last, transpose them in the model."
            )

    @torch.no_grad()
    def usable_part(self, data: Dataset) -> Dataset:
        """`data` without its examples that hold NaN or infinity, unless the task masks those."""
        nonfinite = data.nonfinite_rows()
        if not len(nonfinite) or not self._is_scorable:
            return data
        clean = np.setdiff1d(np.arange(len(data)), nonfinite)
        self.module.eval()
        inputs, labels = read_batch(data, np.append(_evenly(nonfinite), _evenly(clean)))
        if self.loss(self.outputs(inputs), labels).isfinite():
            return data
        if not len(clean):
            raise InputError(f"Every example of {data.name} holds NaN or infinity. Fill those in.")
        warn_once(
            f"Left out {len(nonfinite)} of the examples of {data.name}, such as number "
            f"{nonfinite[0]}: they hold NaN or infinity, which would spoil the loss."
        )
        return data.subset(clean)

    def try_on(self, sample: Dataset) -> None:
        """As `check_fits`, but lenient with a task that only its own step can run."""
        try:
            self.check_fits(sample)
        except InputError:
            if not self.task.step or self.task.loss:  # a step may need neither `forward` nor a loss
                raise
            self._is_scorable = False

    def _misfit(self, data: Dataset, inputs: Any, labels: Any, error: Exception) -> str:
        found = f"labels of shape {describe(labels)}"
        fix = "Check the sizes of its first and last layers, and that the loss takes such labels."
        if data.has_plain_labels:
            found = f"{data.labels.dtype} labels from {data.labels.min()} to {data.labels.max()}"
        elif describe(labels) == describe(inputs):
            found = "no labels, so the inputs are the target"
            fix = "Give (input, label) pairs or dicts with a 'label', or give Task a loss."
        if not isinstance(inputs, Tensor):
            fix += " To choose the model's arguments, give Task a collate."
        if self.task.step and not self.task.loss:
            fix = "Scoring needs a loss even beside a step: give Task one, or leave this data out."
        return (
            f"The model does not fit {data.name} (inputs of shape {describe(inputs)}, {found}): "
            f"{str(error).rstrip('.')}. {fix}"
        )

    def _place_input(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            return leaf.to(self.device, self._dtype)
        return self._place(leaf)

    def _place(self, leaf: Any) -> Any:
        return leaf.to(self.device) if hasattr(leaf, "to") else leaf


class _Caller:
    """Passes a batch's inputs to a module in the way that its `forward` asks for them."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        try:
            found = list(inspect.signature(module.forward).parameters.values())
        except ValueError:  # TorchScript has no signature
            found = []
        named = [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._names = {p.name for p in named}
        self._required = {p.name for p in named if p.default is p.empty}
        self._takes_one = len(found) == len(named) == 1
        self._takes_any_name = any(p.kind is p.VAR_KEYWORD for p in found)

    def __call__(self, inputs: Any) -> Any:
        if isinstance(inputs, Mapping):
            named = {k: v for k, v in inputs.items() if self._takes_any_name or k in self._names}
            if named and self._required <= named.keys():
                return self._module(**named)
        elif type(inputs) in (tuple, list) and not self._takes_one:
            return self._module(*inputs)
        elif isinstance(inputs, Tensor) and inputs.shape[1:2] == (len(self._required),) != (1,):
            return self._module(*inputs.unbind(1))  # arrays of one shape were stacked
        return self._module(inputs)


def _evenly(rows: Array, count: int = 16) -> Array:
    return rows[:: 1 + len(rows) // count]


def _size_weight_observers(module: nn.Module) -> None:
    """Under quantisation-aware training, buffers take their shapes when they first see a weight."""
    for layer in module.modules():
        if callable(observer := getattr(layer, "weight_fake_quant", None)):
            observer(layer.weight)


def _checked_device(name: str) -> torch.device:
    device = torch.device(name)
    if (device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()) or (
        device.type == "mps" and not torch.backends.mps.is_available()
    ):
        raise InputError(f"PyTorch finds no {name} device here. Use --device cpu.")
    return device
