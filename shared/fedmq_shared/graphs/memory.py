"""How much more memory this process can take before it is refused, or killed."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from fedmq_shared.errors import OutOfMemory

MEMORY_SHARE = 0.8  # of what is available, which a step may take
OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")

# By controller, for cgroups v2 and v1: the limit, the use, and the cache that can be dropped.
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def check_spare(needed: int) -> int:
    """How many bytes a step may take, which must be more than `needed`."""
    if (spare := int(MEMORY_SHARE * available_bytes())) <= needed:
        raise out_of_memory(spare)
    return spare


def out_of_memory(spare: int) -> OutOfMemory:
    return OutOfMemory(
        f"A step needs more than the {spare // 2**20} MiB that this device can spare. "
        "Lower --batch-size, or choose a smaller model."
    )


def available_bytes() -> int:
    """The least of what the machine, this process's cgroups and its address space have left."""
    if platform.libc_ver()[0] == "glibc":  # or what an earlier session freed would count as used
        ctypes.CDLL(None).malloc_trim(0)
    left = psutil.virtual_memory().available, *_left_in_cgroups(), *_left_in_address_space()
    return max(0, min(left))


def _left_in_address_space() -> Iterator[int]:
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            yield limit - process.memory_info().vms


def _left_in_cgroups() -> Iterator[int]:
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in _FILES:
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # no such file, or a limit of "max"
                    yield _left_in(CGROUPS / controller / group, *_FILES[controller])


def _left_in(group: Path, limit: str, usage: str, cache: str) -> int:
    left = int((group / limit).read_text()) - int((group / usage).read_text())
    with suppress(OSError):
        statistics = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
        left += int(statistics.get(cache, 0))
    return left
