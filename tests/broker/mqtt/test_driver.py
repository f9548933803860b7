"""The live event loop, while its worker runs it between quick jobs."""

import math
import threading

import pytest

from fedmq_broker.local.broker import LocalBroker
from fedmq_broker.mqtt.driver import LiveDriver
from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_broker.transport.node import Node
from fedmq_shared.protocol.events import Connected, Finished, Meter, Posted, Work
from fedmq_shared.protocol.signatures import Verifier
from fedmq_shared.protocol.topics import Address, Topics


class Chain:
    """A role that runs its jobs one after another, and passes on what is posted to it."""

    def __init__(self, jobs):
        self.meter, self.wake_at, self.done = Meter(), math.inf, False
        self.jobs, self.results, self.threads = list(jobs), [], set()

    def handle(self, event, now):
        self.threads.add(threading.current_thread().name)
        if isinstance(event, Posted):
            event.value()
        if isinstance(event, Finished):
            if isinstance(event.result, Exception):
                raise event.result
            self.results.append(event.result)
            self.done = not self.jobs
        if isinstance(event, Connected | Finished) and self.jobs:
            return [Work(self.jobs.pop(0), 0)]
        return []


@pytest.fixture(scope="module")
def endpoint():
    with LocalBroker() as broker:
        yield broker.endpoint


def driver_of(role: Chain, endpoint: Endpoint) -> LiveDriver:
    address, keys = Address(Topics("default"), "pi"), Verifier(None, "default")
    node = Node(role, address, keys, chunk_size=1024, max_message_size=1024)
    return LiveDriver(node, endpoint, keepalive=60)


def test_quick_jobs_keep_their_order_and_never_run_on_the_callers_thread(endpoint):
    role = Chain(lambda n=n: (n, threading.current_thread().name) for n in range(200))
    driver_of(role, endpoint).run()
    assert role.results == [(n, "fedmq-work") for n in range(200)]
    assert "fedmq-work" in role.threads


def test_a_job_that_turns_out_long_does_not_stop_the_loop(endpoint):
    handled = threading.Event()

    def wait_for_the_loop():
        driver.post(Posted(handled.set))
        return handled.wait(60)

    role = Chain([*20 * [int], wait_for_the_loop])
    driver = driver_of(role, endpoint)
    driver.run()
    assert role.results[-1] is True


def test_the_roles_error_is_raised_to_the_caller(endpoint):
    with pytest.raises(ZeroDivisionError):
        driver_of(Chain([*20 * [int], lambda: 1 / 0, int]), endpoint).run()
