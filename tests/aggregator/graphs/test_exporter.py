import random

import numpy as np
import pytest
import torch
import zstandard
from support import LINEAR, ROOT, blobs, request
from torch import nn

from fedmq import Task
from fedmq.models.built_in import BUILT_IN
from fedmq.models.exporting.stored_graph import StoredGraph
from fedmq_aggregator.graphs import ExportError, export_graphs, operators, tracing
from fedmq_client.onnx.trainer import OnnxTrainer
from fedmq_client.torch.trainer import TorchTrainer
from fedmq_shared.config.loading import resolve
from fedmq_shared.torch.datasets import as_dataset

CONFIG = resolve({"batch_size": 8}).config


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("mlp", (9,)),
        ("cnn", (3, 35, 33)),
        ("cnn", (3, 50)),
        ("compact", (3, 40)),
        ("scatternet", (3, 16, 18)),
        ("scatternet", (3, 40)),
        ("compact-mirror", (3, 14, 14)),
    ],
)
def test_built_in_models_train_and_evaluate_as_in_torch(name, shape):
    task, data = Task(lambda: BUILT_IN[name](shape, 3)), blobs(8, shape=shape)
    bundle = export_graphs(task, data, CONFIG, fedfa=True)
    assert str(ROOT).encode() not in zstandard.decompress(bundle)
    has_wavelets = name == "scatternet" and len(shape) == 3  # its graph holds the fixed filters
    assert len(bundle) < (80_000 if has_wavelets else 50_000)
    ours, theirs = OnnxTrainer(bundle, data, threads=1), TorchTrainer(task, data, "cpu")
    assert ours.layout.digest == theirs.layout.digest and ours.can_augment == theirs.can_augment
    weights = theirs.initial_weights(0)
    found, expected = (
        trainer.train(request(weights, batch_size=8, augment="fedfa", rate=100.0)).delta
        for trainer in (ours, theirs)
    )
    assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)
    np.testing.assert_allclose(
        ours.outputs(weights, data), theirs.outputs(weights, data), atol=1e-4
    )


class Then(nn.Linear):
    def __init__(self, function):
        super().__init__(6, 3)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (Task(LINEAR.model, step=print), "Task.step"),
        (Task(LINEAR.model, optimizer=torch.optim.Adam), "Task.optimizer"),
        (Task(lambda: nn.Linear(6, 3).double()), "float64"),
        (Task(lambda: Then(lambda x: x if x.sum() > 0 else -x)), "branches on a tensor's values"),
        (Task(lambda: Then(lambda x: x + x[x > 0].sum())), "selects with a mask"),
        (Task(lambda: Then(lambda x: x.sort(1).values)), "uses sort"),
        (Task(lambda: Then(torch.lgamma)), "uses lgamma"),
        (Task(lambda: Then(lambda x: x * torch.poisson(torch.ones(3)))), "uses poisson"),
        (Task(lambda: Then(lambda x: x * random.random())), "Python's or NumPy's generator"),
        (Task(lambda: Then(lambda x: x * int(x.detach().numpy().max() < 1e6))), "with NumPy"),
    ],
)
def test_a_task_that_cannot_be_exported_is_told_why(task, cause):
    with pytest.raises(ExportError, match=cause):
        export_graphs(task, blobs(9), CONFIG, fedfa=False)


def test_inputs_must_be_one_tensor():
    task = Task(lambda: nn.Bilinear(6, 2, 3))
    data = as_dataset((torch.randn(9, 6), torch.randn(9, 2), torch.arange(9) % 3), "data", task)
    with pytest.raises(ExportError, match=r"inputs are .* not one tensor"):
        export_graphs(task, data, CONFIG, fedfa=False)


@pytest.mark.parametrize(
    ("operator", "cause"), [("Sigmoid", "disagree on the gradient of bias"), ("Elu", "'Elu'")]
)
def test_a_wrong_rule_is_caught_before_any_device_sees_it(monkeypatch, operator, cause):
    monkeypatch.setitem(operators.RULES, "tanh", lambda graph, _, x: graph.add(operator, x))
    with pytest.raises(ExportError, match=cause):
        export_graphs(Task(lambda: Then(torch.tanh)), blobs(9), CONFIG, fedfa=False)


def test_tracing_stops_before_it_fills_the_memory(monkeypatch):
    monkeypatch.setattr(tracing, "available_bytes", lambda: 2**20)
    with pytest.raises(ExportError, match="too large to trace"):
        export_graphs(Task(lambda: nn.Linear(6, 10**4)), blobs(9), CONFIG, fedfa=False)


def test_the_graph_that_a_small_client_keeps_has_every_name_of_a_tied_weight():
    def tied():
        model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3))
        model[1].weight = model[0].weight
        return model

    data = blobs(8)
    ours = OnnxTrainer(export_graphs(Task(tied), data, CONFIG, fedfa=False), data, threads=1)
    weights = TorchTrainer(Task(tied), data, "cpu").initial_weights(0)
    tensors = ours.layout.tensors_of(weights)
    assert (
        StoredGraph(ours.graph_for(tensors), tensors).tensors.keys() == tied().state_dict().keys()
    )
    assert ours.outputs(weights, data).shape == (8, 3)


def test_the_defaults_of_a_private_run_give_small_graphs():
    shape, config = (1, 28, 28), resolve({"epsilon": 3}).config
    task, data = Task(lambda: BUILT_IN["scatternet"](shape, 10)), blobs(8, shape=shape)
    bundle = export_graphs(task, data, config, fedfa=False)
    assert len(zstandard.decompress(bundle)) < 200_000
    OnnxTrainer(bundle, data, threads=1).check_private()
