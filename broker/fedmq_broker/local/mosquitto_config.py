"""The parts of Mosquitto's configuration that private and provisioned brokers share."""

import base64
import hashlib
import secrets
from pathlib import Path
from typing import Literal

QUEUE_LIMITS = (
    "max_queued_messages 100000",  # 0, for unlimited, is broken in some releases
    f"max_queued_bytes {2**28}",  # for each subscriber, but it does not count QoS 0
    f"memory_limit {2**30}",  # this does: past it, the broker hangs up on whoever sends
)


def access_file(mosquitto: str, option: Literal["acl_file", "password_file"], file: Path) -> str:
    """The lines that make the program `mosquitto` use an ACL or a password file.

    From 2.1 on each option has a plug-in, and 3.0 is to have only those.
    """
    prefix, name = Path(mosquitto).parent.parent, f"mosquitto_{option}.so"
    plugins = sorted([*prefix.glob(f"lib*/{name}"), *prefix.glob(f"lib/*/{name}")])
    if plugins:
        return f"global_plugin {plugins[0]}\nplugin_opt_{option} {file}"
    return f"{option} {file}"


def password_hash(password: str) -> str:
    """A hash in mosquitto_passwd's form. The passwords are random, so few iterations will do."""
    salt, iterations = secrets.token_bytes(12), 101
    digest = hashlib.pbkdf2_hmac("sha512", password.encode(), salt, iterations)
    return f"$7${iterations}${base64.b64encode(salt).decode()}${base64.b64encode(digest).decode()}"
