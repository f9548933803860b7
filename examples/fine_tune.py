"""Fine-tunes the head of a torchvision model; the frozen body never travels.

    python examples/fine_tune.py [resnet18.safetensors]

Without a file of weights the body is random, which is enough to tell light from dark.
"""

import sys

import torch
from safetensors.torch import load_file
from torch.utils.data import TensorDataset, random_split
from torchvision.models import resnet18

import fedmq


def model() -> torch.nn.Module:
    net: torch.nn.Module = resnet18().requires_grad_(False)
    if sys.argv[1:]:
        net.load_state_dict(load_file(sys.argv[1]))
    net.fc = torch.nn.Linear(512, 2)
    return net


labels = torch.arange(192) % 2
images = torch.randn(192, 3, 32, 32) + (2 * labels - 1).view(-1, 1, 1, 1)
validation, *shards = random_split(TensorDataset(images, labels), [64] * 3)
result = fedmq.simulate(
    fedmq.Task(model), clients=shards, validation=validation, rounds=5, optimizer="adam"
)
print(result, "after", result.summary["bytes_up"] + result.summary["bytes_down"], "bytes")
