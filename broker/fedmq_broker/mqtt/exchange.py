"""Runs one of the short exchanges that come before a run, on a connection of its own."""

from collections.abc import Callable

from fedmq_broker.mqtt.driver import LiveDriver
from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_broker.transport.node import Node
from fedmq_shared.config.settings import Transport
from fedmq_shared.protocol.events import StateMachine
from fedmq_shared.protocol.messages import Status
from fedmq_shared.protocol.signatures import Signer, Verifier
from fedmq_shared.protocol.topics import Address, Topics
from fedmq_shared.schema import MAX_BYTES


def exchange(
    role: StateMachine,
    name: str,
    keys: Signer | Verifier,
    settings: Transport,
    max_message_size: int = 2 * MAX_BYTES,
    status: Callable[[int], Status] | None = None,
) -> None:
    """Drive `role` under this name until it is done."""
    address = Address(Topics(settings.federation), name)
    node = Node(
        role,
        address,
        keys,
        chunk_size=settings.chunk_size,
        max_message_size=max_message_size,
        status=status,
    )
    endpoint = Endpoint.parse(settings.broker, settings.credentials)
    LiveDriver(node, endpoint, keepalive=settings.keepalive).run()
