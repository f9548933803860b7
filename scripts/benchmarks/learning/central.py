"""The same model trained in one place with Adam, which is what a federation is compared with."""

import json
from collections.abc import Sequence

import numpy as np
import torch

from benchmarks.context import Build
from fedmq.experiments.compare import Summary
from fedmq_shared.config.settings import Settings
from fedmq_shared.dataset import ArrayDataset, Dataset
from fedmq_shared.storage.durable import replacing
from fedmq_shared.torch.datasets import read_batch
from fedmq_shared.torch.metrics import score
from fedmq_shared.torch.model import TorchModel
from fedmq_shared.torch.process import all_seeded, use_threads


def central_summary(settings: Settings, build: Build, rate: float) -> Summary:
    """The scores after an epoch for each round, on all clients' data. `settings.out` keeps them."""
    assert settings.out and settings.rounds
    file = settings.out / "scores.json"
    if not file.exists():
        federation = build(settings)
        spec, data = federation.spec, pooled(federation.shards)
        assert spec.validation and spec.test
        network = TorchModel(spec.task, settings.seed, "cpu", data)
        train(network, data, rate, settings.rounds, settings.seed)
        tested = score(network, spec.test)
        summary = {
            "rounds": [{"accuracy": score(network, spec.validation).accuracy}],
            "test_accuracy": tested.accuracy,
            "test_balanced_accuracy": tested.balanced,
        }
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as stream:
            stream.write(json.dumps(summary).encode())
    return dict(json.loads(file.read_bytes()))


def pooled(shards: Sequence[Dataset]) -> ArrayDataset:
    batches = [shard.batch(np.arange(len(shard))) for shard in shards]
    inputs, labels = map(np.concatenate, zip(*batches, strict=True))
    return ArrayDataset(inputs, labels)


def train(network: TorchModel, data: Dataset, rate: float, epochs: int, seed: int) -> None:
    optimizer = torch.optim.Adam(network.trained, rate)
    network.module.train()
    threads = use_threads(1)
    with all_seeded(seed):
        for _ in range(epochs):
            for rows in np.array_split(torch.randperm(len(data)).numpy(), -(-len(data) // 32)):
                inputs, labels = read_batch(data, rows)
                optimizer.zero_grad()
                torch.autograd.backward(network.loss(network.outputs(inputs), labels))
                optimizer.step()
    use_threads(threads)
