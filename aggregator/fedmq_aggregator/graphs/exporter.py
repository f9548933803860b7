"""Makes a task's bundle of graphs, and checks each one against PyTorch."""

import warnings
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedmq_aggregator.graphs.errors import ExportError
from fedmq_aggregator.graphs.steps import evaluation_step, training_step
from fedmq_aggregator.graphs.tracing import Named, Step, run_with_noise, trace, with_tied_names
from fedmq_shared.dataset import Dataset
from fedmq_shared.errors import InputError
from fedmq_shared.fedfa import BINS
from fedmq_shared.graphs.bundle import Bundle, Example, FeatureShape, Graph, unpack_bundle
from fedmq_shared.graphs.session import Session
from fedmq_shared.protocol.messages import TrainConfig
from fedmq_shared.tensors.layout import Weights
from fedmq_shared.tensors.packing import Array, Tensors
from fedmq_shared.torch.datasets import read_batch
from fedmq_shared.torch.fedfa.stages import Stage, after_stages, stages_of
from fedmq_shared.torch.metrics import Scorer
from fedmq_shared.torch.model import TorchModel
from fedmq_shared.torch.modes import train_mode
from fedmq_shared.torch.nested import describe, main_output
from fedmq_shared.torch.process import all_seeded, random_state
from fedmq_shared.torch.task import Task

TOLERANCE = 0.02  # rounding alone can tip a ReLU or a maximum, and move a gradient by a thousandth
MAX_BATCH_SIZE = 4096
_NUDGE = 0.01  # added to the weights, so that a layer that starts at zero hides nothing


def export_graphs(task: Task, sample: Dataset, config: TrainConfig, *, fedfa: bool) -> bytes:
    """The bundle with which a device trains `task` on data like `sample`, without PyTorch.

    With `fedfa` it has a graph for FedFA too, if the model has stages for it.
    """
    if task.has_own_training:
        raise ExportError(f"it has Task.{'step' if task.step else 'optimizer'}, which is Python")
    if config.batch_size > MAX_BATCH_SIZE:
        raise ExportError(f"its batch size is over {MAX_BATCH_SIZE}")
    try:
        with all_seeded(0), warnings.catch_warnings(action="ignore"):
            packed = _Exporter(task, sample, config).bundle(fedfa=fedfa).pack()
        unpack_bundle(packed)
    except (ExportError, InputError):
        raise
    except Exception as error:  # from the user's code, from PyTorch, or from a device's limits
        raise ExportError(_cause_of(error)) from error
    return packed


def _cause_of(error: Exception) -> str:
    return (str(error).strip().partition("\n")[0] or repr(error))[:300]


class _Exporter:
    """Traces each step on one batch, and checks it on another with other weights."""

    def __init__(self, task: Task, sample: Dataset, config: TrainConfig) -> None:
        self._network = TorchModel(task, 0, "cpu", sample)
        self._data = self._network.usable_part(sample)
        self._config = config
        self._weights = self._network.read()
        self._rng = np.random.default_rng(0)
        if odd := {tensor.dtype for tensor in self._network.trained} - {torch.float32}:
            raise ExportError(f"its parameters are {odd.pop()}, and devices train in float32")

    def bundle(self, *, fedfa: bool) -> Bundle:
        network, config = self._network, self._config
        inputs, labels = self._batch(config.batch_size)
        stages = stages_of(network, self._data, config.augment_layers)
        with torch.no_grad():
            outputs = main_output(network.outputs(inputs))
        if outputs.shape[:1] != (config.batch_size,):
            raise ExportError("its output does not have a row for each example")
        rule = Scorer(network, self._data).rule_for(outputs, labels)
        takes_offset = network.classifies(self._data)
        has_classes = takes_offset or (
            rule.metric == "accuracy" and outputs.numel() > labels.numel()
        )
        offset = {"offset": self._normal(outputs.shape[1])} if takes_offset else {}
        shapes = self._shapes_of(stages, inputs)
        aligns = config.augment in ("fedfa+", "align")
        with_fedfa = None
        if fedfa and stages:
            more = offset | self._fedfa_inputs(shapes, aligns=aligns)
            with_fedfa = self._graph(partial(training_step, network, stages), more)
        return Bundle(
            layout=network.layout.pack(),
            batch_size=config.batch_size,
            inputs=_example_of(inputs),
            labels=_example_of(labels),
            outputs=_example_of(outputs),
            classes=outputs.shape[rule.class_axis] if has_classes else None,
            takes_offset=takes_offset,
            score=None if network.task.metric else rule,
            training=self._graph(partial(training_step, network, ()), offset),
            evaluation=with_tied_names(
                self._graph(partial(evaluation_step, network), {}), network.module
            ),
            fedfa=with_fedfa,
            stages=shapes,
            aligns=aligns,
            per_example=self._per_example(),
        )

    def _per_example(self) -> Graph | str:
        """The graph for DP-SGD, or why there is none. Other training does not need it."""
        train_mode(self._network.module)
        for name, layer in self._network.module.named_modules():
            if layer.training and getattr(layer, "running_mean", None) is not None:
                return f"its layer {name!r}, a {type(layer).__name__}, keeps statistics of the data"
        try:
            return self._graph(partial(training_step, self._network, ()), {}, batch_size=1)
        except Exception as error:  # it is the user's code, and may raise anything
            return f"on a batch of one, {_cause_of(error)}"

    @torch.no_grad()
    def _shapes_of(self, stages: list[Stage], inputs: Tensor) -> tuple[FeatureShape, ...]:
        shapes = {}

        def measure(index: int, features: Tensor) -> Tensor:
            shapes[index] = FeatureShape(*features.shape[:2])
            return features

        self._network.module.train()
        with after_stages(stages, measure):
            self._network.outputs(inputs)
        return tuple(shapes[index] for index in range(len(stages)))

    def _graph(self, step: Step, more: Tensors, batch_size: int | None = None) -> Graph:
        size = batch_size or self._config.batch_size
        inputs, before = _as_torch(self._feed(size) | more), random_state()
        graph = trace(step, inputs)
        if random_state() != before:
            raise ExportError("it draws random numbers from Python's or NumPy's generator")
        session = Session(graph, threads=1)
        feed, noise = self._feed(size) | more, session.draw_noise(self._rng)
        expected = run_with_noise(step, _as_torch(feed), iter(_as_torch(noise).values()))
        held = {name.replace("tensor/", "buffer/", 1): values for name, values in feed.items()}
        found = held | session.run(feed | noise)
        self._compare(found, {name: tensor.numpy() for name, tensor in expected.items()})
        return graph

    def _compare(self, found: Tensors, expected: Tensors) -> None:
        for name, theirs in expected.items():
            parts = {name: slice(None)}
            if name == "gradient":
                parts = {f"gradient of {k}": at for k, at in self._network.layout.spans.items()}
            ours, theirs = (np.nan_to_num(a.astype(float)).ravel() for a in (found[name], theirs))
            floor = 0.01 * np.linalg.norm(theirs) + 1e-6  # some gradients are all rounding
            for part, at in parts.items():
                error = np.linalg.norm(ours[at] - theirs[at])
                if not error <= TOLERANCE * (np.linalg.norm(theirs[at]) + floor):
                    raise ExportError(f"the graph and PyTorch disagree on the {part}")

    def _batch(self, size: int) -> tuple[Tensor, Tensor]:
        rows = np.resize(self._rng.permutation(len(self._data)), size)
        inputs, labels = read_batch(self._data, rows)
        for name, part in ("inputs", inputs), ("labels", labels):
            if not isinstance(part, Tensor):
                raise ExportError(f"its {name} are {describe(part)}, and not one tensor")
        return self._network.place_inputs(inputs), labels

    def _feed(self, size: int) -> Tensors:
        layout, (inputs, labels) = self._network.layout, self._batch(size)
        vector = self._weights.vector + _NUDGE * self._normal(layout.size)
        tensors = layout.tensors_of(Weights(vector, self._weights.buffers, self._weights.frozen))
        batch = {"inputs": inputs.numpy(force=True), "labels": labels.numpy(force=True)}
        return batch | {f"tensor/{name}": values for name, values in tensors.items()}

    def _fedfa_inputs(self, stages: tuple[FeatureShape, ...], *, aligns: bool) -> Tensors:
        inputs = {}
        for index, stage in enumerate(stages):
            inputs[f"redraw/{index}"] = self._normal(stage.rows, 2, stage.channels)
            inputs[f"means/{index}"] = np.full((stage.rows, stage.rows), 1 / stage.rows, np.float32)
            inputs[f"divisor/{index}"] = np.array(stage.rows, np.float32)
        if aligns:
            inputs["target"] = np.full((stages[-1].channels, BINS), 1 / BINS, np.float32)
            inputs["aligned"] = np.array(1, np.float32)
        return inputs

    def _normal(self, *shape: int) -> Array:
        return self._rng.standard_normal(shape, np.float32)


def _as_torch(arrays: Tensors) -> Named:
    return {name: torch.from_numpy(values.copy()) for name, values in arrays.items()}


def _example_of(batch: Tensor) -> Example:
    return Example(batch.numpy(force=True).dtype.name, tuple(batch.shape[1:]))
