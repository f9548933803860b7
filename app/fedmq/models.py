"""Built-in models, which fit themselves to the data's shape, and users' models by name."""

import importlib
import importlib.util
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from fedmq_shared.errors import InputError

Factory = Callable[[], nn.Module]


def mlp(shape: Sequence[int], outputs: int) -> nn.Module:
    hidden = 48
    return _he(
        nn.Flatten(), nn.Linear(math.prod(shape), hidden), nn.ReLU(), nn.Linear(hidden, outputs)
    )


def cnn(shape: Sequence[int], outputs: int) -> nn.Module:
    """After LeNet, for images (C×H×W) or signals (C×T). Larger inputs get more stages."""
    if len(shape) not in (2, 3):
        raise InputError(f"cnn takes images or signals, not inputs of shape {shape}. Use mlp.")
    channels, *sides = shape
    convolution, pool = (nn.Conv2d, nn.MaxPool2d) if len(sides) == 2 else (nn.Conv1d, nn.MaxPool1d)
    layers: list[nn.Module] = []
    while len(layers) < 6 or min(sides) > 5:
        width = min(16 * 2 ** (len(layers) // 3), 64)
        kernel, padding = (5, 0) if min(sides) >= 12 else (3, 1)
        # Pooling first leaves the ReLU a quarter of the work, for the same result.
        layers += [convolution(channels, width, kernel, padding=padding), pool(2, ceil_mode=True)]
        layers.append(nn.ReLU())
        channels, sides = width, [(side + 2 * padding - kernel + 2) // 2 for side in sides]
    hidden = 128
    head = nn.Linear(channels * math.prod(sides), hidden), nn.ReLU(), nn.Linear(hidden, outputs)
    model = _he(*layers, nn.Flatten(), *head)
    if len(sides) == 2:  # CPU kernels are faster in this order
        model.to(memory_format=torch.channels_last)
    return model


def _he(*layers: nn.Module) -> nn.Sequential:
    """With He's initialisation, but for the last layer, so that the first outputs are small."""
    for layer in layers[:-1]:
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    return nn.Sequential(*layers)


BUILT_IN = {"mlp": mlp, "cnn": cnn}


def find_model(name: str, shape: Sequence[int], outputs: int) -> Factory:
    if name in BUILT_IN:
        return partial(BUILT_IN[name], tuple(shape), outputs)
    source, _, attribute = name.rpartition(":")
    if not source:
        raise InputError(
            f"There is no model {name!r}. Use {', '.join(BUILT_IN)}, "
            "package.module:factory or file.py:factory."
        )
    factory = getattr(_import(source), attribute, None)
    if not callable(factory):
        raise InputError(f"{source} has no function or class {attribute!r}. Check --model.")
    return factory  # type: ignore[no-any-return]


def _import(source: str) -> ModuleType:
    try:
        if not source.endswith(".py"):
            sys.path.append(str(Path.cwd()))
            return importlib.import_module(source)
        path = Path(source).resolve(strict=True)
        sys.path.append(str(path.parent))  # for the file's own imports
        spec = importlib.util.spec_from_file_location(f"_fedmq_user_{path.stem}", path)
        assert spec and spec.loader
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except Exception as error:  # it is the user's code, and may raise anything
        raise InputError(
            f"Cannot load {source}: {type(error).__name__}: {error}. Check --model."
        ) from error
    return module
