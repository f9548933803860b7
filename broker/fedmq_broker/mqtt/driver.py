"""Drives a node from a real broker, the monotonic clock and a worker thread."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_broker.mqtt.link import InboxItem, Link, Subscribed
from fedmq_broker.mqtt.log_limit import limited_log
from fedmq_broker.transport.node import Node, Packet
from fedmq_shared.errors import FedmqError
from fedmq_shared.protocol.events import Connected, Event, Finished, Tick, Work
from fedmq_shared.protocol.topics import AGGREGATOR
from fedmq_shared.tensors.blas import one_blas_thread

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
            worker = stack.enter_context(ThreadPoolExecutor(1, "fedmq-work"))
            stack.enter_context(self._link)
            stack.callback(on_leaving)
            stack.callback(self._leaving.set)
            wait = (
                self._alarmed_wait(stack) if self._node.address.name == AGGREGATOR else self._wait
            )
            while not self._node.role.done:
                stimulus = self._as_stimulus(wait())
                outputs = self._node.handle(stimulus, time.monotonic())
                self._link.publish(*(each for each in outputs if isinstance(each, Packet)))
                for output in outputs:
                    if isinstance(output, Work):
                        worker.submit(self._work, output)

    def _wait(self, slack: float = 0.0) -> InboxItem:
        seconds = self._node.wake_at + slack - time.monotonic()
        return self._link.receive(min(max(seconds, 0), _MAX_WAIT)) or Tick()

    def _alarmed_wait(self, stack: ExitStack) -> Callable[[], InboxItem]:
        from fedmq_broker.mqtt.alarm import Alarm  # clients need not import APScheduler

        alarm = stack.enter_context(Alarm(lambda: self._link.post(Tick())))

        def wait() -> InboxItem:
            alarm.set(self._node.wake_at, time.monotonic())
            return self._wait(_BACKSTOP)

        return wait

    def _as_stimulus(self, item: InboxItem) -> Packet | Event:
        if isinstance(item, FedmqError):
            raise item
        if isinstance(item, Subscribed):
            self._node.limit_chunks(item.limits.chunk_size)
            self._node.broker_retains = item.limits.retains
            return Connected()
        return item

    def _work(self, work: Work) -> None:
        started, cpu_started = time.monotonic(), time.process_time()
        try:
            result = work.outcome()
        except SystemExit as error:  # it would end only this thread, and the run would hang
            self.fail(FedmqError(f"A model or a plug-in called exit({error.code!r})."))
            return
        seconds = max(time.monotonic() - started, 1e-6)
        cpu_share = (time.process_time() - cpu_started) / seconds
        if self.slowdown > 1:
            self._leaving.wait(seconds * (self.slowdown - 1))
        self._link.post(Finished(result, seconds * self.slowdown, cpu_share, work.job))
