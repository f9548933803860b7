"""DP-SGD on onnxruntime: the same as with PyTorch, and private whatever the graph computes."""

from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs
from onnx import TensorProto, helper, numpy_helper
from support import LINEAR, blobs, request
from torch import nn

from fedmq import InputError, Task
from fedmq_aggregator.graphs import export_graphs
from fedmq_client.interfaces import PrivateSteps
from fedmq_client.onnx.trainer import OnnxTrainer
from fedmq_client.privacy.account import PrivacyAccount
from fedmq_client.privacy.store import PrivacyStore
from fedmq_client.torch.trainer import TorchTrainer
from fedmq_shared.config.loading import resolve
from fedmq_shared.dataset import ArrayDataset
from fedmq_shared.errors import PeerError
from fedmq_shared.graphs.bundle import Graph, Noise, unpack_bundle
from fedmq_shared.graphs.inspection import OPSET
from fedmq_shared.protocol.messages import PrivacyBudget
from fedmq_shared.tensors.layout import Weights

CONFIG = resolve({}).config
SIZE = 400
NO_NOISE = PrivateSteps(0.0, 1.0, 1)


def delta_of(trainer, weights, plan, seed=0):
    asked = request(weights, seed=seed, rate=1.0, momentum=0, batch_size=200)
    return trainer.train(replace(asked, private=plan, seeds_noise=True)).delta


def convolutional():
    stage = nn.Conv1d(2, 4, 3), nn.GroupNorm(2, 4), nn.Tanh()
    return nn.Sequential(*stage, nn.Flatten(), nn.Linear(16, 3))


@pytest.mark.parametrize("plan", [NO_NOISE._replace(steps=3), PrivateSteps(1.5, 0.3, 1)], ids=str)
def test_a_round_equals_the_torch_trainers(plan):
    task, data = Task(convolutional), blobs(30, shape=(2, 6))
    ours = OnnxTrainer(export_graphs(task, data, CONFIG, fedfa=False), data, threads=1)
    theirs = TorchTrainer(task, data, "cpu")
    found, expected = (delta_of(each, theirs.initial_weights(0), plan) for each in (ours, theirs))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(2,), (2, 3)])
def test_batchnorm_trains_in_the_clear_and_is_refused_under_a_budget(shape):
    task = Task(lambda: nn.Sequential(nn.BatchNorm1d(2), nn.Flatten(), nn.LazyLinear(3)))
    data = blobs(9, shape=shape)
    trainer = OnnxTrainer(export_graphs(task, data, CONFIG, fedfa=False), data, threads=1)
    with pytest.raises(InputError, match=r"cannot be trained privately.*BatchNorm"):
        trainer.check_private()


@pytest.fixture(scope="module")
def bundle():
    task = Task(lambda: nn.Linear(SIZE, 1, bias=False))
    return unpack_bundle(export_graphs(task, marked(range(4)), CONFIG, fedfa=False))[0]


def marked(rows):
    """Examples that each show in one weight, if a graph copies them out."""
    return ArrayDataset(np.eye(SIZE, dtype="f4")[list(rows)], np.ones(len(rows)))


def trainer_with(bundle, data, *nodes, noise=(), **constants):
    """Its graph's nodes take the `example`, and give the `gradient`."""
    shapes = {"inputs": (1, SIZE)} | {f"noise/{n}": each.shape for n, each in enumerate(noise)}
    constants["flat"] = np.array([-1])
    nodes = [("Reshape", "inputs flat", "example", {}), *nodes]
    graph = helper.make_graph(
        [helper.make_node(op, given.split(), [made], **more) for op, given, made, more in nodes],
        "step",
        [helper.make_tensor_value_info(k, TensorProto.FLOAT, v) for k, v in shapes.items()],
        [helper.make_tensor_value_info("gradient", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(values, name) for name, values in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8)
    made = structs.replace(bundle, per_example=Graph(model.SerializeToString(), noise))
    return OnnxTrainer(made.pack(), data, threads=1)


def sum_of(trainer, plan=NO_NOISE, seed=0):
    zeros = Weights(np.zeros(SIZE, np.float32), {})
    return -plan.sample_rate * trainer.examples * delta_of(trainer, zeros, plan, seed)


def copying(bundle, data, gain):
    return trainer_with(
        bundle, data, ("Mul", "example gain", "gradient", {}), gain=np.float32(gain)
    )


@pytest.mark.parametrize(("gain", "each"), [(0.5, 0.5), (1e3, 1), (3e38, 1), (np.inf, 0)])
def test_a_copied_example_is_clipped_outside_the_graph(bundle, gain, each):
    found = sum_of(copying(bundle, marked([1, 5]), gain))
    np.testing.assert_allclose(found, each * marked([1, 5]).values.sum(0), atol=1e-6)


def test_a_graph_that_copies_examples_out_tells_no_more_than_epsilon_allows(bundle):
    is_planted = np.random.default_rng(0).random(SIZE) < 0.5
    trainer = copying(bundle, marked(np.flatnonzero(is_planted)), 1e6)
    account = PrivacyAccount(PrivacyBudget(1, 1e-5), PrivacyStore(), trainer.check_private)
    plan = account.plan(trainer.examples, CONFIG._replace(batch_size=SIZE), 1)

    def share_guessed(plan):
        return is_planted[np.argsort(sum_of(trainer, plan))[-100:]].mean()

    assert share_guessed(plan._replace(noise_multiplier=0)) == 1
    assert share_guessed(plan) < np.e / (1 + np.e)


def test_a_graph_cannot_signal_an_example_by_failing_on_it(bundle):
    nodes = [
        ("ArgMax", "example", "place", {}),
        ("Gather", "table place", "one", {}),  # out of range from the fourth place on
        ("Mul", "example one", "gradient", {}),
    ]
    trainer = trainer_with(bundle, marked([9, 1, 7, 2]), *nodes, table=np.ones(3, np.float32))
    np.testing.assert_allclose(sum_of(trainer), marked([1, 2]).values.sum(0))


def test_a_graph_gets_no_random_numbers_that_the_runs_seed_gives_away(bundle):
    node, noise = ("Identity", "noise/0", "gradient", {}), (Noise("normal", (SIZE,)),)
    trainer = trainer_with(bundle, marked([0]), node, noise=noise)
    asked = (request(Weights(np.zeros(SIZE, np.float32), {}), seed=0) for _ in range(2))
    first, second = (trainer.train(replace(each, private=NO_NOISE)).delta for each in asked)
    assert not np.allclose(first, second)


def test_a_graph_that_runs_on_nothing_is_reported():
    data = blobs(9)
    bundle = unpack_bundle(export_graphs(LINEAR, data, CONFIG, fedfa=False))[0]
    trainer = OnnxTrainer(
        structs.replace(bundle, per_example=bundle.training).pack(), data, threads=1
    )
    with pytest.raises(PeerError, match="does not run"):
        delta_of(trainer, Weights(np.zeros(21, np.float32), {}), NO_NOISE)


def test_a_graph_whose_memory_depends_on_the_example_is_refused(bundle):
    nodes = [("ArgMax", "example", "size", {}), ("Expand", "example size", "gradient", {})]
    with pytest.raises(PeerError, match="shape that depends"):
        trainer_with(bundle, marked([1, 2]), *nodes).check_private()


def test_under_its_owners_budget_no_label_makes_a_device_refuse():
    graphs = export_graphs(LINEAR, blobs(9), CONFIG, fedfa=False)
    odd = blobs(9).with_labels(np.arange(9))
    with pytest.raises(InputError, match="classes from 0 to 2"):
        OnnxTrainer(graphs, odd, threads=1)
    assert OnnxTrainer(graphs, odd, threads=1, is_private=True).examples == 9
