"""One process of a fedmq federation under measurement. Durability is on."""

import logging
import multiprocessing
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import cast

import numpy as np
import torch

from benchmarks.overhead.job import Job, mark
from fedmq.local.federation import Federation
from fedmq.runtime.server_app import open_live
from fedmq.runtime.server_spec import ServerSpec
from fedmq_aggregator.records import ClosedRound
from fedmq_broker.mqtt.driver import LiveDriver
from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_client.interfaces import Trainer, TrainRequest, TrainResult
from fedmq_client.own_model.learner import Learner
from fedmq_client.runtime.app import drive_client
from fedmq_client.runtime.equipment import Equipment
from fedmq_shared.config.loading import resolve
from fedmq_shared.config.settings import Settings
from fedmq_shared.machine import keep_freed_memory
from fedmq_shared.protocol.signatures import Verifier
from fedmq_shared.tensors.layout import Layout, Slot, Weights
from fedmq_shared.torch.model import TorchModel
from fedmq_shared.torch.task import Task

CLIENTS_PER_PROCESS = 10  # in a fleet of any size, so that each client has as many neighbours


def vector_task(size: int) -> Task:
    return Task(lambda: torch.nn.Linear(size, 1, bias=False))


class RandomTrainer:
    """In place of training: Gaussian deltas, a fresh window into noise that was drawn once."""

    can_augment = False

    def __init__(self, size: int, seed: int) -> None:
        self.layout = Layout([Slot("weight", "float32", (1, size), "trained")])
        self.class_counts, self.examples = np.array([100]), 100
        self._noise = np.random.default_rng(seed).standard_normal(2 * size, np.float32) / 1e4

    def initial_weights(self, seed: int) -> Weights:
        return TorchModel(vector_task(self.layout.size), seed, "cpu", None).read()

    def train(self, request: TrainRequest) -> TrainResult:
        start = request.rng.integers(self.layout.size)
        return TrainResult(self._noise[start : start + self.layout.size].copy(), {}, {})


def serve(job: Job, settings: Settings) -> None:
    mark("idle")
    spec = ServerSpec(vector_task(job.parameters), None)
    if not job.parameters:
        spec = Federation.named(settings).spec
    with open_live(spec, settings.model_copy(update={"out": Path(job.out)})) as server:

        def after_round(closed: ClosedRound) -> None:
            row = closed.row
            accepted = sum(entry.verdict == "accepted" for entry in closed.entries)
            mark("round", accuracy=row["accuracy"], seconds=row["seconds"], updates=accepted)

        server.run.on_commit.append(after_round)
        LiveDriver(server.node, Endpoint.parse(settings.broker), keepalive=settings.keepalive).run()


def take_part(job: Job, index: int, settings: Settings) -> None:
    name = f"client-{index}"
    if job.parameters:
        equipment = Equipment(Learner(cast(Trainer, RandomTrainer(job.parameters, index))))
    else:
        equipment = Federation.named(settings).client_specs()[index].equipment
    drive_client(
        equipment,
        settings.model_copy(update={"name": name, "out": Path(job.out, name)}),
        Verifier(None, settings.federation),
    )


def share_process(job: Job, indices: Sequence[int], settings: Settings) -> None:
    """Run several clients, each in a thread."""
    # Every thread that waits for the GIL wakes once in this interval, which devices never do.
    sys.setswitchinterval(1.0)
    with ThreadPoolExecutor(len(indices)) as pool:
        list(pool.map(lambda index: take_part(job, index, settings), indices))


def main() -> None:
    keep_freed_memory()  # as the command line does
    logging.getLogger("fedmq").setLevel(logging.ERROR)
    job = Job.from_arguments()
    # Without training, sync mode makes sure that every round carries every client's update.
    work = {"policy": "always", "mode": "sync", "decision_window": 60} if job.parameters else {}
    broker = f"mqtt://127.0.0.1:{job.port}"
    settings = resolve(job.data_settings() | work | {"codec": job.codec, "broker": broker})
    if not job.indices:
        serve(job, settings)
    elif len(job.indices) == 1:
        take_part(job, job.indices[0], settings)
    else:
        for start in range(0, len(job.indices), CLIENTS_PER_PROCESS):
            arguments = job, job.indices[start : start + CLIENTS_PER_PROCESS], settings
            multiprocessing.get_context("fork").Process(
                target=share_process, args=arguments
            ).start()


if __name__ == "__main__":
    main()
