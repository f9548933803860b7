"""The aggregator signs what it sends (Ed25519), and a device acts only on what its key signed."""

import hashlib
from collections.abc import Callable
from functools import lru_cache

from nacl.exceptions import BadSignatureError
from nacl.signing import SigningKey, VerifyKey

from fedmq_shared.errors import PeerError
from fedmq_shared.protocol import wire
from fedmq_shared.protocol.messages import Announcement, Message, Model, Receipt, Signed

KEY_BYTES, SIGNATURE_BYTES = 32, 64


class Signer:
    """An aggregator's private key, for one federation."""

    def __init__(self, private_key: bytes, federation: str) -> None:
        self._key = SigningKey(private_key)
        self._federation = federation
        self.public_key = bytes(self._key.verify_key)

    def sign(self, message: Message) -> Signed:
        content = wire.encode(message)
        signature = self._key.sign(_statement(content, self._federation)).signature
        return Signed(content, signature, b"" if _is_routine(message) else self.public_key)


class Verifier:
    """A device's check of its aggregator's messages.

    With no `key`, it keeps that of the first aggregator to answer it, and tells `on_first_key`.
    `on_other_key` hears of each answer from an aggregator that has another.
    """

    def __init__(
        self,
        key: bytes | None,
        federation: str,
        on_first_key: Callable[[bytes], None] = lambda _: None,
        on_other_key: Callable[[bytes], None] = lambda _: None,
    ) -> None:
        self.key = key
        self.is_answered = False
        """Whether the aggregator with that key has answered this process."""
        self._federation = federation
        self._on_first_key = on_first_key
        self._on_other_key = on_other_key

    def open(self, message: Message) -> Message | None:
        """What the aggregator said, or None if nothing shows that it was this device's."""
        if not isinstance(message, Signed):
            raise PeerError(f"a {type(message).__name__} must be signed")
        key, statement = message.key or self.key, _statement(message.content, self._federation)
        if not (key and _is_valid(key, message.signature, statement)):
            return None
        content = wire.decode(message.content)
        if not isinstance(content, Announcement):  # which may be retained from long ago
            self._on_answer(key)
        return content if key == self.key else None

    def _on_answer(self, key: bytes) -> None:
        if self.key is None:
            self._on_first_key(key)
            self.key = key
        if key == self.key:
            self.is_answered = True
        else:
            self._on_other_key(key)


def signed_size(message: Message) -> int:
    """The bytes of a message as it travels."""
    key = b"" if _is_routine(message) else bytes(KEY_BYTES)
    return len(wire.encode(Signed(wire.encode(message), bytes(SIGNATURE_BYTES), key)))


def _is_routine(message: Message) -> bool:
    """Whether every round has it. By then a device knows the key, which need not travel."""
    if isinstance(message, Announcement):
        return message.phase == "open"
    return isinstance(message, Model | Receipt)


def _statement(content: bytes | memoryview, federation: str) -> bytes:
    """What is signed. It names the federation, so that no other takes the same message."""
    return f"fedmq/{federation}/".encode() + hashlib.sha256(content).digest()


@lru_cache(maxsize=8)  # simulated devices all check the same announcement
def _is_valid(key: bytes, signature: bytes, statement: bytes) -> bool:
    try:
        VerifyKey(bytes(key)).verify(statement, bytes(signature))
    except (BadSignatureError, ValueError):
        return False
    return True
