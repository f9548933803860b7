"""Publishes on one topic of any broker, and reconnects whenever it must."""

from collections.abc import Sequence

from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_broker.mqtt.session import Session
from fedmq_broker.mqtt.user_broker import KEEPALIVE, UserBroker
from fedmq_broker.transport.node import Packet


class Publisher:
    """A connection for predictions. It has no thread, so its owner must call `connect` often."""

    def __init__(self, endpoint: Endpoint, topic: str) -> None:
        self._broker = UserBroker(endpoint, "predictions", "--predictions")
        self._topic = topic
        self._session: Session | None = None

    def connect(self) -> bool:
        """Keep the connection up, and say whether it is. A refusal raises `InputError`."""
        if session := self._session:
            session.pump()
            session.keep_alive()
            if not session.ended.is_set():
                return True
            self.close()
        self._session = self._broker.connect()
        return self._session is not None

    def publish(self, payloads: Sequence[bytes]) -> bool:
        """Whether the broker has answered for all. If not, some may have got through."""
        if not self._session:
            return False
        packets = [Packet(self._topic, payload) for payload in payloads]
        if (are_allowed := self._session.deliver(packets, KEEPALIVE)) is None:
            self.close()
            return False
        if are_allowed:
            self._broker.forget_warning()
        else:
            self._broker.warn_once(self._broker.acl_message(f"publishing on {self._topic}"))
        return True

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._session = None
