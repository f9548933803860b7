"""State that belongs to the whole process: PyTorch's threads, and the global random generators."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_seeding = threading.RLock()


def use_threads(threads: int) -> int:
    """Set how many threads PyTorch computes on, and return how many it used before."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    return before


@contextmanager
def torch_seeded(seed: int) -> Iterator[None]:
    """Seed PyTorch's CPU generator, and restore it afterwards."""
    with _seeding, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def all_seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and PyTorch, and restore them afterwards."""
    with torch_seeded(seed):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        seed_all(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def seed_all(seed: int) -> None:
    """Seed the global CPU generators of Python, NumPy and PyTorch. It is not undone."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def seed_gpus(seed: int) -> None:
    """Seed every accelerator's generator as well as the CPU's. It is not undone."""
    torch.manual_seed(seed)


def uses_cuda() -> bool:
    return bool(torch.cuda.is_initialized())


def random_state() -> object:
    """A value that changes whenever anything draws from a global CPU generator."""
    return random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()
