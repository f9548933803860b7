"""Gradients of seeded layers. Each model holds many side by side, since an export takes a while."""

import random

import numpy as np
import pytest
import torch
from support import blobs, request
from torch import nn

from fedmq import Task
from fedmq_aggregator.graphs import export_graphs, exporter
from fedmq_client.onnx.trainer import OnnxTrainer
from fedmq_client.torch.trainer import TorchTrainer

BATCH, CHANNELS = 6, 4


class SideBySide(nn.Module):
    """Each layer sits between parameters of its own, which show its gradient and its output."""

    def __init__(self, layers, shape):
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.gains = nn.ParameterList(1 + torch.rand(shape) for _ in layers)
        self.heads = nn.ModuleList(nn.LazyLinear(3, bias=False) for _ in layers)

    def forward(self, x):
        parts = zip(self.layers, self.gains, self.heads, strict=True)
        return sum(head(layer(x * gain).flatten(1)) for layer, gain, head in parts) / len(
            self.heads
        )


class Calling(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def layer_of(name, axes):
    return getattr(nn, f"{name}{axes}d")


def window(pick, axes):
    kernel = [pick([1, 2, 3, 4]) for _ in range(axes)]
    return kernel, [pick([1, 2, 3]) for _ in kernel], [pick(range(k // 2 + 1)) for k in kernel]


def convolutions(pick, axes):
    for _ in range(8):
        dilation = [pick([1, 2]) for _ in range(axes)]
        yield layer_of("Conv", axes)(CHANNELS, 8, *window(pick, axes), dilation, pick([1, 2, 4]))
    for mode in "zeros", "reflect", "replicate", "circular":
        kernel, groups = pick([2, 3, 5]), pick([1, 2])
        yield layer_of("Conv", axes)(CHANNELS, 6, kernel, 1, "same", 1, groups, padding_mode=mode)


def transposed_convolutions(pick, axes):
    for _ in range(8):
        kernel, stride, padding = window(pick, axes)
        extra, groups = [pick(range(s)) for s in stride], pick([1, 2, 4])
        yield layer_of("ConvTranspose", axes)(
            CHANNELS, 8, kernel, stride, padding, extra, groups, dilation=pick([1, 2])
        )
    for mode in "nearest", ["linear", "bilinear"][axes - 1]:
        yield nn.Upsample(scale_factor=pick([1.5, 2]), mode=mode)


def pools(pick, axes):
    for ceil_mode in [False, True] * 2:
        yield layer_of("MaxPool", axes)(*window(pick, axes), pick([1, 2]), ceil_mode=ceil_mode)
        tiled = layer_of("MaxPool", axes)(pick([2, 3]), ceil_mode=ceil_mode)
        yield Calling(lambda x, pool: pool(x + (x.round() - x).detach()), tiled)  # with ties
        yield layer_of("AvgPool", axes)(*window(pick, axes), ceil_mode, pick([False, True]))
        for name in "AdaptiveAvgPool", "AdaptiveMaxPool":
            yield layer_of(name, axes)([pick([1, 3, 5]) for _ in range(axes)])
    yield from (layer_of(name, axes)(1) for name in ("AdaptiveAvgPool", "AdaptiveMaxPool"))


def norms(pick, axes):
    yield layer_of("BatchNorm", axes)(CHANNELS, momentum=pick([0.1, 0.5]))
    yield layer_of("BatchNorm", axes)(CHANNELS, affine=False, track_running_stats=False)
    yield layer_of("BatchNorm", axes)(CHANNELS).requires_grad_(False)
    yield layer_of("InstanceNorm", axes)(CHANNELS, affine=True)
    yield from (nn.GroupNorm(groups, CHANNELS) for groups in (1, 2, 4))
    yield nn.utils.parametrizations.weight_norm(layer_of("Conv", axes)(CHANNELS, 3, 2))
    for norm in nn.LayerNorm, nn.RMSNorm:
        yield Calling(lambda x, layer: layer(x.movedim(1, -1)), norm(CHANNELS))


def activations(pick, axes):
    names = (
        "ELU GELU Hardsigmoid Hardswish LeakyReLU LogSigmoid Mish PReLU ReLU6 SELU SiLU Softplus"
    )
    yield from (getattr(nn, name)() for name in names.split())
    yield from (nn.ReLU(inplace=True), nn.GELU("tanh"), nn.GLU(1), nn.Softmax(1), nn.Tanh())
    yield nn.Sequential(nn.LazyLinear(pick([3, 7])), nn.Sigmoid())


def indexing(pick, axes):
    def overwritten(x):
        x[:, 1] = x[:, 0] * 2
        x[:, ::2] += 1
        x[x < -1] = 0
        return x

    yield Calling(overwritten)
    yield Calling(lambda x: x * nn.functional.one_hot(x.argmin(-1), x.shape[-1]))
    yield Calling(lambda x: x[:, [3, 0, 0]][..., 1::3])
    yield Calling(lambda x: torch.cat([x.max(1).values, x.std(1), x.cumsum(1)[:, -2]], 1))
    yield Calling(lambda x: nn.functional.normalize(x.flip(1).roll(1, 2)).masked_fill(x > 1, 0))
    yield Calling(lambda x, table: table(x.argmax(1)) * x[:, 0, ..., None], nn.Embedding(4, 3, 0))


def recurrent(pick, axes):
    for kind in nn.GRU, nn.LSTM, nn.RNN:
        both = pick([False, True])
        layer = kind(CHANNELS, pick([3, 8]), 2 - both, batch_first=True, bidirectional=both)
        yield Calling(lambda x, layer: layer(x.mT[:, :3])[0], layer)


def attention(pick, axes):
    def masked(x, layer):
        later = torch.ones(x.shape[2], x.shape[2], dtype=torch.bool).triu(1)
        return layer(x.mT, x.mT, x.mT, attn_mask=later)[0]

    yield Calling(masked, nn.MultiheadAttention(CHANNELS, pick([1, 2]), batch_first=True))
    encoder = nn.TransformerEncoderLayer(
        CHANNELS, 2, 8, 0, batch_first=True, norm_first=pick([False, True])
    )
    yield Calling(lambda x, layer: layer(x.mT), encoder)
    yield Calling(lambda x: nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True))


def dropouts(pick, axes):
    yield from (nn.Dropout(pick([0.1, 0.5])), nn.Dropout1d(0.3), nn.AlphaDropout(0.2))
    yield Calling(lambda x: x + torch.randn_like(x) * torch.rand(x.shape))
    yield Calling(lambda x: x * torch.empty_like(x).normal_(1, 2) + torch.empty(x.shape).uniform_())


def job(layers, axes, seed):
    shape = (CHANNELS, *random.Random(seed).sample(range(7, 13), axes))
    task = Task(lambda: SideBySide(list(layers(random.Random(seed).choice, axes)), shape))
    return task, blobs(BATCH, seed, shape)


@pytest.mark.parametrize(
    ("layers", "axes", "seed"),
    [
        (kind, n, seed)
        for kind in (convolutions, transposed_convolutions, pools)
        for n in (1, 2)
        for seed in (n, n + 2)
    ]
    + [(pools, 1, 12), (norms, 1, 0), (norms, 2, 1), (activations, 1, 0), (indexing, 2, 0)]
    + [(kind, 1, seed) for kind in (recurrent, attention) for seed in (0, 4)],
)
def test_gradients_agree_with_torch(layers, axes, seed):
    task, data = job(layers, axes, seed)
    theirs = TorchTrainer(task, data, "cpu")
    weights = theirs.initial_weights(seed)
    # One step, so long that the update is the gradient to full precision.
    settings = {"rate": 2.0**20, "batch_size": BATCH, "weight_decay": 0, "augment": "none"}
    bundle = export_graphs(task, data, request(weights, **settings).config, fedfa=False)
    ours = OnnxTrainer(bundle, data, threads=1)
    found, expected = (t.train(request(weights, **settings)) for t in (ours, theirs))
    for index in {name.split(".")[1] for name in ours.layout.spans}:
        spans = [at for name, at in ours.layout.spans.items() if name.split(".")[1] == index]
        own = np.r_[*spans]
        error = np.linalg.norm(found.delta[own] - expected.delta[own])
        assert error < 1e-5 * np.linalg.norm(expected.delta[own]), f"layer {index}"
    assert found.buffers.keys() == expected.buffers.keys()
    for name, values in expected.buffers.items():
        np.testing.assert_allclose(found.buffers[name], values, rtol=1e-5, atol=1e-6)


def test_dropout_agrees_with_torch_on_the_same_noise_which_the_device_draws(monkeypatch):
    monkeypatch.setattr(exporter, "TOLERANCE", 1e-5)
    task, data = job(dropouts, 1, 0)
    data = data.subset(np.zeros(BATCH, int))  # so that the order of examples changes nothing
    weights = TorchTrainer(task, data, "cpu").initial_weights(0)
    bundle = export_graphs(task, data, request(weights, batch_size=BATCH).config, fedfa=False)
    trainer = OnnxTrainer(bundle, data, threads=1)
    one, again, other = (
        trainer.train(request(weights, seed=seed, batch_size=BATCH)).delta for seed in (0, 0, 1)
    )
    assert np.array_equal(one, again) and not np.allclose(one, other, atol=1e-4)


def test_dropout_keeps_its_share_of_the_values():
    task = Task(lambda: nn.Sequential(nn.Dropout(0.3), nn.Linear(5000, 3, bias=False)))
    data = blobs(2, shape=(5000,))
    weights = TorchTrainer(task, data, "cpu").initial_weights(0)
    asked = request(weights, batch_size=2, weight_decay=0, rate=1e6)
    trainer = OnnxTrainer(export_graphs(task, data, asked.config, fedfa=False), data, threads=1)
    dropped_twice = np.mean(trainer.train(asked).delta == 0)
    assert dropped_twice == pytest.approx(0.3**2, abs=0.02)
