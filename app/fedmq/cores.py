"""How many threads to compute with."""

import os


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def use_threads(threads: int | None, sharers: int = 1) -> None:
    """`threads` if set, else this process's share of the cores."""
    import torch

    torch.set_num_threads(threads or max(1, core_count() // sharers))
