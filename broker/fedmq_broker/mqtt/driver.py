"""Drives a node from a real broker, the monotonic clock and a worker thread.

Handing a job to the worker and back costs as much as a small job itself. So while jobs are quick,
the worker also runs the event loop between them. The caller's thread takes the loop back every
second, so a job that turns out long holds nothing up for longer.
"""

import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum
from queue import SimpleQueue
from typing import TYPE_CHECKING

from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_broker.mqtt.link import InboxItem, Link, Subscribed
from fedmq_broker.mqtt.log_limit import limited_log
from fedmq_broker.transport.node import Node, Packet
from fedmq_shared.errors import FedmqError
from fedmq_shared.protocol.events import Connected, Event, Finished, Tick, Work
from fedmq_shared.protocol.topics import AGGREGATOR
from fedmq_shared.tensors.blas import one_blas_thread

if TYPE_CHECKING:
    from fedmq_broker.mqtt.alarm import Alarm

_QUICK_SECONDS, _LOAN_SECONDS = 0.1, 1.0
_BACKSTOP = 1.0  # how late a wake-up may be when the wall clock jumps back under the alarm
_MAX_WAIT = 3600.0


class LiveDriver:
    """The event loop of one participant in a real run."""

    def __init__(
        self, node: Node, endpoint: Endpoint, *, keepalive: float, will: Packet | None = None
    ) -> None:
        self.slowdown = 1.0
        """The factor by which work is made to last longer, to imitate a slower device."""
        self._node = node
        self._link = Link(endpoint, node.address, keepalive=keepalive, will=will)
        self._leaving = threading.Event()
        self._is_aggregator = node.address.name == AGGREGATOR
        self._alarm: Alarm | None = None
        self._unsent: list[Packet] = []  # until the loop would wait, so that they leave together
        self._jobs: SimpleQueue[Work | None] = SimpleQueue()
        self._seconds: dict[Enum | None, float] = {}  # that each kind of job last took
        self._turn = threading.Lock()  # held by the thread that runs the loop
        self._loan_ends = -math.inf
        self._returned = threading.Event()  # ends a loan early
        self._error: BaseException | None = None

    def fail(self, error: FedmqError) -> None:
        """Make `run` raise this. Any thread may call it."""
        self._link.post(error)

    def post(self, event: Event) -> None:
        """Give the node an event. Any thread may call it."""
        self._link.post(event)

    def run(self, *, on_leaving: Callable[[], None] = lambda: None) -> None:
        """Run until the role is done. `on_leaving` should make any running work return."""
        with ExitStack() as stack:
            stack.enter_context(limited_log())
            stack.enter_context(one_blas_thread())
            self._turn.acquire()
            worker = threading.Thread(target=self._work_through, name="fedmq-work")
            worker.start()
            stack.callback(worker.join)
            stack.callback(self._jobs.put, None)
            stack.enter_context(self._link)
            stack.callback(on_leaving)
            stack.callback(self._leaving.set)
            stack.callback(self._send)
            if self._is_aggregator:
                from fedmq_broker.mqtt.alarm import Alarm  # clients need not import APScheduler

                self._alarm = stack.enter_context(Alarm(lambda: self._link.post(Tick())))
            while not self._node.role.done:
                if self._handle(self._next(math.inf)):
                    self._lend_loop()

    def _next(self, until: float) -> InboxItem:
        if not self._link.has_items:
            self._send()
        wake_at, now = self._node.wake_at, time.monotonic()
        if self._alarm:
            self._alarm.set(wake_at, now)
            wake_at += _BACKSTOP
        return self._link.receive(min(max(min(wake_at, until) - now, 0), _MAX_WAIT)) or Tick()

    def _handle(self, item: InboxItem) -> bool:
        """Give the node an item. Returns whether that starts a job of a kind that was quick."""
        if isinstance(item, FedmqError):
            raise item
        if isinstance(item, Subscribed):
            self._node.limit_chunks(item.limits.chunk_size)
            self._node.broker_retains = item.limits.retains
            item = Connected()
        outputs, is_quick = self._node.handle(item, time.monotonic()), False
        self._unsent += [each for each in outputs if isinstance(each, Packet)]
        for work in outputs:
            if isinstance(work, Work):
                is_quick = self._seconds.get(work.job, math.inf) < _QUICK_SECONDS
                if self._is_aggregator or not is_quick:  # clients time their links by its answers
                    self._send()
                self._returned.clear()
                self._jobs.put(work)
        return is_quick and not self._node.role.done

    def _send(self) -> None:
        if self._unsent:
            packets, self._unsent = self._unsent, []
            self._link.publish(*packets)

    def _lend_loop(self) -> None:
        """Let the worker run the loop between its jobs, for a while."""
        self._loan_ends = time.monotonic() + _LOAN_SECONDS
        try:
            self._turn.release()
            self._returned.wait(_LOAN_SECONDS)
        finally:
            self._loan_ends = -math.inf
            self._link.post(Tick())
            self._turn.acquire()
        if self._error:
            raise self._error

    # The worker's thread.

    def _work_through(self) -> None:
        while work := self._jobs.get():
            outcome, work = self._work(work), None
            if self._jobs.empty() and self._turn.acquire(blocking=False):
                self._borrow_loop(outcome)
            else:
                self._returned.set()
                self._link.post(outcome)
            del outcome  # like the work, it may hold a model

    def _borrow_loop(self, outcome: InboxItem) -> None:
        """Run the loop until there is another job, or the loan ends."""
        is_quick = False
        try:
            is_quick = self._handle(outcome)
            while self._jobs.empty() and not self._node.role.done:
                if time.monotonic() >= self._loan_ends:
                    break
                is_quick = self._handle(self._next(self._loan_ends))
        except BaseException as error:  # `run` raises it
            self._error = error
        self._turn.release()
        if not is_quick:
            self._returned.set()

    def _work(self, work: Work) -> Finished | FedmqError:
        started, cpu_started = time.monotonic(), time.process_time()
        try:
            result = work.outcome()
        except SystemExit as error:  # it would end only this thread, and the run would hang
            return FedmqError(f"A model or a plug-in called exit({error.code!r}).")
        seconds = max(time.monotonic() - started, 1e-6)
        cpu_share = (time.process_time() - cpu_started) / seconds
        if self.slowdown > 1:
            self._leaving.wait(seconds * (self.slowdown - 1))
        self._seconds[work.job] = seconds * self.slowdown
        return Finished(result, seconds * self.slowdown, cpu_share, work.job)
