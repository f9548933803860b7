"""What stays on the scheduler and on each worker while a command uses the cluster.

This module is pickled by value and imports nothing of fedmq. So the scheduler needs no fedmq, and
a worker with the wrong one can still say so.
"""

import asyncio
import importlib
import pickle
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import cloudpickle
from distributed import Scheduler, Worker, WorkerPlugin, get_worker


class UnfitWorker(Exception):
    """A worker's fedmq is not the user's. The arguments are its address and what it has."""


class Resident(WorkerPlugin):
    """Holds a pickled service: a context manager that yields the function which tasks call.

    The scheduler keeps a copy for workers that come later, so no worker's loss takes it away.
    """

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def setup(self, worker: Worker) -> None:
        self._lock = threading.Lock()
        self._stack = ExitStack()
        self._serve: Callable[..., Any] | None = None

    async def teardown(self, worker: Worker) -> None:
        await asyncio.to_thread(self._close)

    def service(self) -> Callable[..., Any]:
        """The service's function. The first task opens it, off the worker's event loop."""
        with self._lock:
            if self._serve is None:
                self._serve = self._stack.enter_context(pickle.loads(self._pickled))
                self._pickled = b""
            return self._serve

    def _close(self) -> None:
        with self._lock:
            self._stack.close()


async def remove_after(client: str, name: str, dask_scheduler: Scheduler) -> None:
    """On the scheduler: remove the plug-in `name` everywhere once its client is gone."""
    while client in dask_scheduler.clients:
        await asyncio.sleep(0.5)
    await asyncio.sleep(2)  # for a plug-in that was still on its way
    if name in dask_scheduler.worker_plugins:
        await dask_scheduler.unregister_worker_plugin(None, name)


def installed() -> str:
    """Which fedmq this process has, in words."""
    try:
        package = importlib.import_module("fedmq")
    except ImportError:
        return "no fedmq"
    return f"fedmq {package.__version__}"


def call(name: str, needed: str, arguments: bytes) -> bytes:
    """Call the service of the plug-in `name` with pickled arguments, and pickle its answer."""
    worker = get_worker()
    if (found := installed()) != needed:
        raise UnfitWorker(worker.address, found)
    resident: Any = worker.plugins[name]
    return bytes(cloudpickle.dumps(resident.service()(*pickle.loads(arguments))))
