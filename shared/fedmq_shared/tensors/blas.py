"""Keeps NumPy's linear algebra on one thread during a run.

The codec's products are small. Spare threads would spin between them, which takes more CPU than the
work itself, and sums would depend on the number of cores.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy  # noqa: F401  # it loads the library that is looked for below
from threadpoolctl import ThreadpoolController

# On ARM, PyTorch brings an OpenBLAS of its own. That one runs on OpenMP, and keeps its threads.
_NUMPY_BLAS = ThreadpoolController().select(threading_layer="pthreads")
_lock, _limit = threading.Lock(), ExitStack()
_runs = 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit the whole process, until the last of its runs has ended."""
    global _runs
    with _lock:
        _runs += 1
        if _runs == 1:
            _take_control()
            _limit.enter_context(_NUMPY_BLAS.limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            _runs -= 1
            if not _runs:
                _take_control()
                _limit.close()


def _take_control() -> None:
    """threadpoolctl ignores all but the thread that last set a limit, and any may end a run."""
    for library in _NUMPY_BLAS.select(internal_api="openblas").lib_controllers:
        library.clear_controlling_thread(force=True)
