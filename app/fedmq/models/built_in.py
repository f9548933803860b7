"""Built-in models, which fit themselves to the data's shape."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedmq_shared.errors import InputError


def mlp(shape: Sequence[int], outputs: int) -> nn.Module:
    hidden = 48
    return _he(
        nn.Flatten(), nn.Linear(math.prod(shape), hidden), nn.ReLU(), nn.Linear(hidden, outputs)
    )


def cnn(shape: Sequence[int], outputs: int) -> nn.Module:
    """After LeNet, for images (C×H×W) or signals (C×T)."""
    if len(shape) not in (2, 3):  # such as a table's rows, which have nothing to slide over
        return mlp(shape, outputs)
    channels, *sides = shape
    convolution, pool = (nn.Conv2d, nn.MaxPool2d) if len(sides) == 2 else (nn.Conv1d, nn.MaxPool1d)
    is_photo = len(sides) == 2 and min(sides) > 32  # it takes more stages, and those need BatchNorm
    layers: list[nn.Module] = []
    for depth in itertools.count():
        if depth >= 2 and min(sides) <= 5:
            break
        width = min(16 * 2**depth, 64)
        kernel, padding = (5, 0) if min(sides) >= 12 and not is_photo else (3, 1)
        layers.append(convolution(channels, width, kernel, padding=padding, bias=not is_photo))
        # Pooling first leaves the ReLU a quarter of the work, for the same result.
        layers += [pool(2, ceil_mode=True), *[nn.BatchNorm2d(width)] * is_photo, nn.ReLU()]
        channels, sides = width, [(side + 2 * padding - kernel + 2) // 2 for side in sides]
    hidden = 128
    head = nn.Linear(channels * math.prod(sides), hidden), nn.ReLU(), nn.Linear(hidden, outputs)
    model = (nn.Sequential if is_photo else _he)(*layers, nn.Flatten(), *head)
    if len(sides) == 2:  # CPU kernels are faster in this order
        model.to(memory_format=torch.channels_last)
    return model


def compact(shape: Sequence[int], outputs: int) -> nn.Module:
    """A few convolutions with BatchNorm and a pooled head, for any size of image or signal."""
    if len(shape) not in (2, 3):
        raise InputError(f"compact takes images or windows, not inputs of shape {shape}. Use mlp.")
    return (_compact_for_images if len(shape) == 3 else _compact_for_signals)(shape[0], outputs)


def compact_mirror(shape: Sequence[int], outputs: int) -> nn.Module:
    if len(shape) != 3:
        raise InputError(f"compact-mirror takes images, not inputs of shape {shape}. Use compact.")
    return _Mirrored(*compact(shape, outputs).children())


def _compact_for_images(channels: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for depth, width in enumerate((32, 32, 64, 64, 128, 128)):
        convolution = nn.Conv2d(channels, width, 3, padding=1, bias=False)
        if depth:  # starting near the identity does a shortcut's job, at no cost
            convolution.weight.data[:channels, :, 1, 1] += torch.eye(channels)
        pools = [nn.MaxPool2d(2, ceil_mode=True)] * (depth % 2 == 0)
        layers += [convolution, *pools, nn.BatchNorm2d(width), nn.SiLU()]
        channels = width
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, outputs)
    return nn.Sequential(*layers, *head).to(memory_format=torch.channels_last)


def _compact_for_signals(channels: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for depth, width in enumerate((32, 32, 32, 64, 64)):
        convolution = nn.Conv1d(channels, width, 5, padding=2, bias=False)
        pools = [nn.MaxPool1d(2, ceil_mode=True)] * (depth % 2 == 0)
        layers += [convolution, *pools, nn.BatchNorm1d(width), nn.ReLU()]
        channels = width
    head = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(channels, outputs)
    return nn.Sequential(*layers, *head)


class _Mirrored(nn.Sequential):
    """Outside training, it averages its outputs for an image and for its mirror image."""

    def forward(self, images: Tensor) -> Tensor:
        batch = images if self.training else torch.cat([images, images.flip(3)])
        for layer in self:
            batch = layer(batch)
        return batch if self.training else batch.reshape(2, -1, batch.shape[1]).mean(0)


def _he(*layers: nn.Module) -> nn.Sequential:
    """With He's initialisation, but for the last layer, so that the first outputs are small."""
    for layer in layers[:-1]:
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    return nn.Sequential(*layers)


BUILT_IN = {"mlp": mlp, "cnn": cnn, "compact": compact, "compact-mirror": compact_mirror}
