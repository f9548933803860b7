"""Connects to a broker that a setting names, and says in that setting's terms what goes wrong."""

import logging
import secrets
import ssl

from fedmq_broker.mqtt.connector import Connector, LoginError, portable_id
from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_broker.mqtt.session import Session
from fedmq_shared.errors import InputError

log = logging.getLogger("fedmq")

KEEPALIVE = 30.0


class UserBroker:
    """Reaches the broker of a device's readings or predictions, which may be any broker."""

    def __init__(self, endpoint: Endpoint, traffic: str, flag: str) -> None:
        self._name = f"The broker of the {traffic}, {endpoint},"
        self._flag = flag
        self._connector = Connector(endpoint, KEEPALIVE)
        self._client_id = portable_id(secrets.token_hex())
        self._last_warning = ""

    def connect(self) -> Session | None:
        """A new session, or None if the broker is away. A refusal raises `InputError`."""
        try:
            return self._connector.connect([self._client_id])
        except LoginError:
            fix = f"Write a valid one into {self._flag}, as USER:PASSWORD@HOST."
            raise InputError(f"{self._name} refused the login. {fix}") from None
        except ssl.SSLCertVerificationError as error:
            raise InputError(
                f"{self._name} has a certificate that does not verify: {error.verify_message}. "
                "Name the file of its authority in the variable SSL_CERT_FILE."
            ) from None
        except OSError as error:
            self.warn_once(f"{self._name} is not reached: {error}. Trying again.")
            return None

    def acl_message(self, action: str) -> str:
        return f"{self._name} forbids {action}. Allow it in its ACL."

    def warn_once(self, message: str) -> None:
        if message != self._last_warning:
            log.warning("%s", message)
        self._last_warning = message

    def forget_warning(self) -> None:
        self._last_warning = ""
