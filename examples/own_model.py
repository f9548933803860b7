"""Your own model and Dataset."""

import torch
from torch.utils.data import TensorDataset, random_split

import fedmq

x = torch.randn(1000, 8)
validation, *shards = random_split(TensorDataset(x, (x[:, 0] > x[:, 1]).long()), [0.2] * 5)
task = fedmq.Task(model=lambda: torch.nn.Linear(8, 2))
print(fedmq.simulate(task, clients=shards, validation=validation, rounds=20))
