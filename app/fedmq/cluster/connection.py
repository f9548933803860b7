"""A connection to a Dask scheduler, whose failures each become one clear message."""

from __future__ import annotations

import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Any

import cloudpickle
from distributed import Client, Future, KilledWorker, as_completed

from fedmq.cluster import resident
from fedmq_shared.errors import FedmqError, InputError

CONNECT_SECONDS = 5
WORKER_SECONDS = 10
MAX_BYTES = 2**31 - 2**20  # of one message in Dask

cloudpickle.register_pickle_by_value(resident)


class _Client(Client):
    """A client that closes itself if it cannot start. Dask's would hold up the process's exit."""

    def __init__(self, address: str) -> None:
        try:
            super().__init__(address, timeout=CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
        except BaseException:
            with suppress(Exception):
                self.close()  # type: ignore[no-untyped-call]
            raise


class Cluster:
    """Workers that each hold one service, and tasks that call it."""

    def __init__(self, client: Client, address: str) -> None:
        self._client = client
        self._address = address
        self._name = f"fedmq-{client.id}"

    def check_workers(self) -> None:
        try:
            self._client.wait_for_workers(1, WORKER_SECONDS)
        except TimeoutError:
            raise InputError(
                f"The Dask scheduler at {self._address} has no workers. Start some, as with "
                f"`dask worker {self._address}`, or wait until the queued ones run."
            ) from None
        for worker, found in self._client.run(resident.installed, on_error="ignore").items():
            if found != resident.installed():
                raise _unfit(worker, found)

    @contextmanager
    def serving(self, service: AbstractContextManager[Callable[..., Any]]) -> Iterator[None]:
        """Send a service to every worker once, and close it there afterwards."""
        pickled = pickle.dumps(service)
        if len(pickled) > MAX_BYTES:
            raise InputError(
                f"The data and the model take {len(pickled) / 1e9:.1f} GB, and Dask sends at most "
                "2.1 GB at once. Use less data, or leave out --cluster."
            )
        # A command that is killed cannot take its data back, so the scheduler sees to that.
        self._client.run_on_scheduler(
            resident.remove_after, self._client.id, self._name, wait=False
        )
        try:
            with suppress(OSError):  # a worker was lost meanwhile; the others have it
                self._client.register_plugin(resident.Resident(pickled), self._name)
            yield
        finally:
            with suppress(FedmqError), self._explained():
                self._client.cancel(
                    [Future(key, self._client) for key in list(self._client.futures)]
                )
                self._client.unregister_worker_plugin(self._name)

    def submit(self, label: str, *arguments: object, retries: int = 0) -> Future[bytes]:
        """Start a call of the service. Dask runs it again if its worker is lost."""
        name, needed = self._name, resident.installed()
        with self._explained():
            future: Future[bytes] = self._client.submit(
                lambda pickled: resident.call(name, needed, pickled),  # a lambda goes by value
                pickle.dumps(arguments),
                key=f"{label}-{uuid.uuid4().hex}",
                retries=retries,
            )
        return future

    def as_completed(self, futures: Iterable[Future[bytes]]) -> Iterator[Future[bytes]]:
        yield from as_completed(list(futures), loop=self._client.loop)

    def answer(self, future: Future[bytes]) -> Any:
        """Wait for what a call returns."""
        with self._explained():
            return pickle.loads(future.result())

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except resident.UnfitWorker as error:
            raise _unfit(*error.args) from None
        except KilledWorker:
            raise FedmqError(
                "Every worker that took one of the tasks died, most likely for lack of memory. "
                "Give the workers more, and run the same command again."
            ) from None
        except Exception as error:
            if self._client.status == "running" and not isinstance(error, CancelledError):
                raise
            raise FedmqError(
                f"Lost the Dask scheduler at {self._address}. Start it, and run the same command "
                "again to resume."
            ) from None


def _unfit(worker: str, found: str) -> InputError:
    return InputError(
        f"The Dask worker at {worker} has {found}, and this is {resident.installed()}. Install "
        "the same version, with its `cluster` extra, on every worker."
    )


@contextmanager
def connect(address: str) -> Iterator[Cluster]:
    """The cluster of the scheduler at `address`, once it has a worker and all have this fedmq."""
    try:
        if not address.strip():
            raise ValueError("the address is empty")
        client = _Client(address)
    except (OSError, TypeError, ValueError, RuntimeError) as error:
        cause = "nothing answers there" if isinstance(error, OSError) else str(error).rstrip(".")
        raise InputError(
            f"Cannot reach a Dask scheduler at {address}: {cause}. Give --cluster the address "
            "that `dask scheduler` prints, such as tcp://10.0.0.5:8786."
        ) from None
    with closing(client):
        cluster = Cluster(client, address)
        cluster.check_workers()
        yield cluster
