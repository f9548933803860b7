"""DP-SGD's gradient for each example, against autograd's, however a model uses its parameters."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from support import blobs, request
from torch import nn
from torch.nn import functional

from fedmq import InputError, Task
from fedmq.models.built_in import cnn
from fedmq.models.scattering import scatternet
from fedmq_client.interfaces import PrivateSteps
from fedmq_client.torch.trainer import TorchTrainer
from fedmq_shared.torch.model import TorchModel

COUNT = 6  # of examples, and of features, so that a wrong axis has the right length


class Net(nn.Module):
    """Some parts, and a function of them and of the inputs, before a linear head."""

    def __init__(self, parts, function):
        super().__init__()
        self.part, self.function, self.head = parts(), function, nn.Linear(6, 3)

    def forward(self, inputs):
        return self.head(self.function(self.part, inputs))


def square():
    return nn.Linear(6, 6)


def low_rank():
    """As LoRA begins: the first factor's gradient is zero until the second has moved."""
    return nn.ParameterList([torch.randn(6, 2), torch.zeros(2, 6)])


def with_a_buffer():
    layer = nn.utils.parametrizations.weight_norm(square())
    layer.register_buffer("mask", torch.arange(6.0))
    return layer


def channels_last():
    layers = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 3, 2))
    return layers.to(memory_format=torch.channels_last)


def rarely_tied(layer, x):
    """The first example takes the branch that the hooks see."""
    is_rare = (x != torch.from_numpy(blobs(COUNT).values[0])).any(1, keepdim=True)
    return layer(x) + is_rare * functional.linear(x, layer.weight.T)


MODELS = {
    "list": (lambda: nn.ParameterList([torch.randn(6, 6)]), lambda p, x: x @ p[0]),
    "dict": (lambda: nn.ParameterDict({"w": torch.randn(6)}), lambda p, x: x * p["w"]),
    "bare": (lambda: nn.Parameter(torch.randn(6)), lambda p, x: x * p),
    "used by the parent": (square, lambda p, x: functional.linear(x, p.weight, p.bias)),
    "tied both ways": (square, lambda p, x: functional.linear(p(x).tanh(), p.weight.T)),
    "tied for some examples": (square, rarely_tied),
    "called twice": (square, lambda p, x: p(p(x).tanh())),
    "forward called directly": (square, lambda p, x: p.forward(x)),
    "called by keyword": (square, lambda p, x: p(input=x)),
    "left in evaluation": (square, lambda p, x: p.eval()(x)),
    "unused": (square, lambda p, x: x),
    "low rank": (low_rank, lambda p, x: x + x @ p[0] @ p[1]),
    "in place": (square, lambda p, x: p(x).mul_(2)),
    "with a buffer": (with_a_buffer, lambda p, x: p(x) * p.mask),
    "time first": (lambda: nn.Linear(1, 1), lambda p, x: p(x.T[..., None])[..., 0].T),
    "positions": (lambda: nn.Embedding(6, 1), lambda p, x: x + p(torch.arange(6)).T),
    "sparse": (lambda: nn.Embedding(2, 1, sparse=True), lambda p, x: p((x > 0).long())[..., 0]),
    "complex": (lambda: nn.Linear(6, 6, dtype=torch.cfloat), lambda p, x: p(x + 1j).abs()),
    "channels last": (channels_last, lambda p, x: p(x.view(-1, 1, 2, 3)).flatten(1)),
    "lstm": (lambda: nn.LSTM(1, 6, batch_first=True), lambda p, x: p(x[..., None])[0][:, -1]),
    "attention": (lambda: nn.MultiheadAttention(6, 2), lambda p, x: p(*[x[None]] * 3)[0][0]),
}


def private_delta(task, data, steps=1):
    """With no noise, and every example in every step."""
    trainer = TorchTrainer(task, data, "cpu")
    trainer.check_private()
    asked = request(trainer.initial_weights(0), momentum=0, augment="none")
    plan = PrivateSteps(0.0, 1.0, steps)
    return trainer.train(replace(asked, learning_rate=1.0, private=plan)).delta


@pytest.mark.parametrize("name", MODELS)
def test_every_parameter_gets_the_clipped_gradients_that_autograd_finds(name):
    task, data = Task(partial(Net, *MODELS[name])), blobs(COUNT)
    network = TorchModel(task, 0, "cpu", data)
    start, weights = network.read().vector, network.read()
    for _ in range(2):
        network.load(weights)
        for inputs, label in zip(torch.tensor(data.values), torch.tensor(data.labels), strict=True):
            loss = functional.cross_entropy(network.module(inputs[None]), label[None])
            found = torch.autograd.grad(loss, network.trained, materialize_grads=True)
            gradient = network.flatten(each.to_dense() for each in found)
            weights.vector[:] -= gradient / max(1, np.linalg.norm(gradient)) / COUNT
    np.testing.assert_allclose(private_delta(task, data, 2), weights.vector - start, atol=1e-5)


@pytest.mark.parametrize("model", [cnn, scatternet])
def test_plain_layers_take_their_examples_in_one_pass(model):
    sizes = []

    def watched():
        module = model((1, 16, 16), 3)
        module.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
        return module

    private_delta(Task(watched), blobs(9, shape=(1, 16, 16)), steps=3)
    assert sizes[-3:] == [9] * 3


def remembering(layer, x):
    layer.mask += layer.training * x.detach().mean(0)
    return x


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ((with_a_buffer, remembering), "buffer 'part.mask' changes"),
        ((square, lambda p, x: functional.linear(x, p.weight).squeeze()), "batch of one"),
    ],
)
def test_a_model_that_has_no_gradient_for_one_example_alone_is_refused(model, cause):
    with pytest.raises(InputError, match=cause):
        TorchTrainer(Task(partial(Net, *model)), blobs(COUNT), "cpu").check_private()
