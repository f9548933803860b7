"""Opens a session in whichever MQTT version, and under whichever client id, a broker accepts."""

import hashlib
import ssl
from collections.abc import Sequence

from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_broker.mqtt.session import Session
from fedmq_broker.transport.node import Packet
from fedmq_shared.errors import InputError
from fedmq_shared.protocol.topics import AGGREGATOR, Address

FIRST_TIMEOUT = 2.0  # for a CONNACK; amqtt meets MQTT 5 with silence
FIRST_DELAY, MAX_DELAY = 0.25, 8.0  # between attempts to connect
_LOGIN_REFUSALS = ("Not authorized", "Bad user name or password", "Banned")


class LoginError(InputError):
    """The broker refused our password or certificate."""

    def __init__(self, endpoint: Endpoint, reason: str) -> None:
        self.revoked = "revoked" in reason
        fix = "Give --credentials that its testbed issued and has not revoked"
        if not endpoint.credentials:
            fix = "Give valid --credentials, or set allow_anonymous true in its config"
        super().__init__(f"The broker at {endpoint} refused the login ({reason}). {fix}.")


class HandshakeError(ConnectionError):
    """Something took the connection, but neither accepted nor refused the login."""


def certificate_error(endpoint: Endpoint, error: ssl.SSLCertVerificationError) -> InputError:
    return InputError(
        f"The certificate of {endpoint} does not verify: {error.verify_message}. Use the host's "
        "name as it was provisioned, and --credentials with that broker's ca.crt. On a network "
        "with a captive portal, log in to that first."
    )


def portable_id(text: str) -> str:
    """A client id for `text` of 23 letters and digits, the most that every broker must take."""
    return "fedmq" + hashlib.sha256(text.encode()).hexdigest()[:18]


def client_ids(address: Address) -> tuple[str, str]:
    """The portable id, and the readable one that a broker's policy may insist on."""
    role = "aggregator" if address.name == AGGREGATOR else f"client:{address.name}"
    readable = f"fedmq:{address.topics.federation}:{role}"
    return portable_id(readable), readable


class Connector:
    """Tries MQTT 5 first on every connect, so that one slow answer never rules it out."""

    def __init__(self, endpoint: Endpoint, keepalive: float, will: Packet | None = None) -> None:
        self.max_timeout = max(keepalive, FIRST_TIMEOUT)
        self._endpoint = endpoint
        self._keepalive = keepalive
        self._will = will
        self._timeout = FIRST_TIMEOUT
        self._versions: tuple[bool, ...] = (True, False)  # whether each is MQTT 5

    def connect(self, ids: Sequence[str]) -> Session:
        """A session under the first of `ids` that is accepted. Raises LoginError or OSError."""
        reasons = []
        for client_id in ids:
            for mqtt5 in self._versions:
                session = Session(self._endpoint, client_id, lambda _: None, mqtt5=mqtt5)
                session.open(self._keepalive, self._timeout, self._will)
                if session.accepted:
                    self._versions = (True,) if mqtt5 else self._versions
                    self._timeout = self.max_timeout if mqtt5 else FIRST_TIMEOUT
                    return session
                silent = not session.ended.is_set()
                session.close()
                reasons.append(session.reason)
                if _is_login_refusal(session.reason):
                    break
            if silent:
                self._timeout = min(2 * self._timeout, self.max_timeout)
                break
        if refusal := next(filter(_is_login_refusal, reasons), None):
            raise LoginError(self._endpoint, refusal)
        raise HandshakeError(
            next(filter(None, reasons), None)
            or "it answers neither MQTT 5 nor 3.1.1. Check the port, and whether it wants "
            "mqtts:// and --credentials"
        )


def _is_login_refusal(reason: str) -> bool:
    return reason in _LOGIN_REFUSALS or reason.startswith("TLS alert")
