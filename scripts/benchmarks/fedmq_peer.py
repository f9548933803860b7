"""One process of a fedmq federation under measurement. Durability is on."""

import logging
import threading
from pathlib import Path

import numpy as np
import torch

from benchmarks.job import Job, mark
from fedmq.aggregator_side import Brief
from fedmq.allocator import keep_freed_memory
from fedmq.cast import Part
from fedmq.client_side import make_learner
from fedmq.federation import Federation
from fedmq.live_aggregator import open_live
from fedmq.live_client import drive_client
from fedmq_aggregator.records import ClosedRound
from fedmq_broker.endpoint import Endpoint
from fedmq_broker.live import LiveDriver
from fedmq_client.learner import Learned, Learner, Lesson
from fedmq_shared.config import resolve
from fedmq_shared.layout import Layout, Slot, Weights
from fedmq_shared.network import Network
from fedmq_shared.settings import Settings
from fedmq_shared.task import Task


def vector_task(size: int) -> Task:
    return Task(lambda: torch.nn.Linear(size, 1, bias=False))


class RandomLearner:
    """In place of training: Gaussian deltas, a fresh window into noise that was drawn once."""

    def __init__(self, size: int, seed: int) -> None:
        self.layout = Layout([Slot("weight", "float32", (1, size), "trained")])
        self.class_counts, self.examples = np.array([100]), 100
        self._noise = np.random.default_rng(seed).standard_normal(2 * size, np.float32) / 1e4

    def initial_weights(self, seed: int) -> Weights:
        return Network(vector_task(self.layout.size), seed, "cpu", None).read()

    def train(self, lesson: Lesson) -> Learned:
        start = lesson.rng.integers(self.layout.size)
        return Learned(self._noise[start : start + self.layout.size].copy(), {}, {})


def serve(job: Job, settings: Settings) -> None:
    mark("idle")
    brief = Brief(vector_task(job.parameters), None)
    if not job.parameters:
        brief = Federation.named(settings).brief
    with open_live(brief, settings.model_copy(update={"out": Path(job.out)})) as side:

        def after_round(closed: ClosedRound) -> None:
            row = closed.row
            accepted = sum(entry.verdict == "accepted" for entry in closed.entries)
            mark("round", accuracy=row["accuracy"], seconds=row["seconds"], updates=accepted)

        side.run.on_commit.append(after_round)
        LiveDriver(side.node, Endpoint.parse(settings.broker), keepalive=settings.keepalive).run()


def take_part(job: Job, index: int, settings: Settings) -> None:
    part = Part(f"client-{index}")
    learner: Learner
    if job.parameters:
        learner = RandomLearner(job.parameters, index)
    else:
        federation = Federation.named(settings)
        learner = make_learner(federation.brief.task, federation.shares[index], part, settings)
    drive_client(learner, part, settings.model_copy(update={"out": Path(job.out, part.name)}))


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
    for index in job.indices:
        threading.Thread(target=take_part, args=(job, index, settings)).start()
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and not thread.daemon:
            thread.join()


if __name__ == "__main__":
    main()
