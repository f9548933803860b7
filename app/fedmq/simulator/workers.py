"""Runs clients' training on every core, with the same result as on one."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from fedmq_client.torch.trainer import TorchTrainer
from fedmq_shared.dataset import Dataset
from fedmq_shared.protocol.events import Work
from fedmq_shared.tensors.blas import one_blas_thread
from fedmq_shared.torch.process import all_seeded, random_state, seed_gpus, use_threads, uses_cuda
from fedmq_shared.torch.task import Task


class Seeding:
    """Runs jobs one after another, each under its own seed, unless they have no need of it.

    fedmq's own training draws from its client's generator, so threads cannot reorder it. A user's
    dropout or transform draws from a global one. The first job shows whether that happens.
    """

    def __init__(self) -> None:
        self.is_parallel: bool | None = None

    def outcome(self, work: Work, seed: int) -> Any:
        if self.is_parallel:
            return work.outcome()
        with all_seeded(seed):
            seed_gpus(seed)
            before = random_state()
            outcome = work.outcome()
            if self.is_parallel is None:
                self.is_parallel = before == random_state() and not uses_cuda()
        return outcome


class Workers:
    """A thread pool for training jobs, used only if they leave the global generators alone."""

    def __init__(self, threads: int, seed: int) -> None:
        self._pool = ThreadPoolExecutor(threads, initializer=use_threads, initargs=(1,))
        self._seeds = np.random.default_rng([seed, 2])
        self._seeding = Seeding()

    def __enter__(self) -> Self:
        # With one thread for each job, sums come out the same on any number of cores.
        self._limits = ExitStack()
        self._limits.callback(use_threads, use_threads(1))
        self._limits.enter_context(one_blas_thread())
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._limits.close()

    def make_trainer(self, task: Task, data: Dataset, device: str) -> TorchTrainer:
        """A trainer for jobs that these workers run."""
        return TorchTrainer(task, data, device)

    def start(self, work: Work) -> Callable[[], Any]:
        """Start a job, and return a call that waits for its outcome."""
        if self._seeding.is_parallel:
            return self._pool.submit(work.outcome).result
        outcome = self._seeding.outcome(work, self._next_seed())
        return lambda: outcome

    def _next_seed(self) -> int:
        return int(self._seeds.integers(2**32))
