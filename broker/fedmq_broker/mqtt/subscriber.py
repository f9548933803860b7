"""Listens to a topic filter on any broker, reconnects whenever it must, and publishes nothing."""

import threading
from collections.abc import Callable
from contextlib import closing
from typing import Self

from fedmq_broker.mqtt.connector import FIRST_DELAY, MAX_DELAY
from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_broker.mqtt.session import Session
from fedmq_broker.mqtt.user_broker import KEEPALIVE, UserBroker
from fedmq_broker.transport.node import Packet
from fedmq_shared.errors import InputError


class Subscriber:
    """Calls `on_packet` for each message while its block lasts, mostly from a thread of its own.

    A broker that refuses the first attempt raises InputError. One that is away is waited for.
    """

    def __init__(self, endpoint: Endpoint, topic: str, on_packet: Callable[[Packet], None]) -> None:
        self._broker = UserBroker(endpoint, "readings", "--dataset")
        self._topic = topic
        self._on_packet = on_packet
        self._closing = threading.Event()
        self._thread: threading.Thread

    def __enter__(self) -> Self:
        self._thread = threading.Thread(target=self._listen, args=[self._connect()], daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join(2.0)  # an attempt to connect may take longer, and then ends by itself

    def _listen(self, session: Session | None) -> None:
        delay = FIRST_DELAY
        while True:
            if session:
                with closing(session):
                    while not (
                        session.wait_until(self._closing.is_set, 1) or session.ended.is_set()
                    ):
                        pass
                delay, session = FIRST_DELAY, None
            if self._closing.wait(delay):
                return
            delay = min(1.5 * delay, MAX_DELAY)
            try:
                session = self._connect()
            except InputError as error:
                self._broker.warn_once(str(error))

    def _connect(self) -> Session | None:
        """A subscribed session, or None if the broker is away."""
        if not (session := self._broker.connect()):
            return None
        session.on_packet, session.marks_retained = self._on_packet, True
        refused = session.subscribe([self._topic], KEEPALIVE)
        if refused == []:
            self._broker.forget_warning()
            return session
        session.close()
        if refused:
            raise InputError(self._broker.acl_message(f"reading {self._topic}"))
        return None
