"""Asks who is there: every client that hears a roll call answers with its status."""

import secrets
from contextlib import closing, suppress

from fedmq_broker.mqtt.connector import Connector, portable_id
from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_broker.transport.node import Packet
from fedmq_shared.errors import FedmqError, InputError, PeerError
from fedmq_shared.protocol import wire
from fedmq_shared.protocol.messages import RollCall, Status
from fedmq_shared.protocol.topics import AGGREGATOR, Address, Topics

_KEEPALIVE = 30.0


def roll_call(endpoint: Endpoint, topics: Topics, seconds: float) -> dict[str, Status]:
    """The status of each client that answers in time."""
    call, address = secrets.randbits(32), Address(topics, AGGREGATOR)
    found: dict[str, Status] = {}

    def hear(packet: Packet) -> None:
        if name := address.sender_of(packet.topic):
            with suppress(PeerError):
                if (
                    isinstance(status := wire.decode(packet.payload), Status)
                    and status.call == call
                ):
                    found[name] = status

    connector = Connector(endpoint, _KEEPALIVE, None)
    try:
        session = connector.connect([portable_id(secrets.token_hex())])
    except OSError as error:
        raise FedmqError(f"Cannot reach the broker at {endpoint.explain(error)}") from None
    with closing(session):
        session.on_packet = hear
        if session.subscribe(address.subscriptions, connector.max_timeout) != []:
            raise InputError("The broker forbids hearing the devices. Use the aggregator's login.")
        session.publish(Packet(topics.round, wire.encode(RollCall(call))))
        session.wait_until(lambda: False, seconds)
    return found
