"""amqtt on loopback, for machines without Mosquitto: `python -m THIS_MODULE PORT [LOGIN_FILE]`.

With a file that holds `user:password`, it lets nobody else in.
"""

import asyncio
import hmac
import sys
from pathlib import Path
from typing import Any

import amqtt.broker
from amqtt.errors import MQTTError
from amqtt.plugins.base import BaseAuthPlugin
from amqtt.session import Session


def is_welcome(session: Session) -> bool:
    if len(sys.argv) < 3:
        return True
    login = f"{session.username}:{session.password}"
    return hmac.compare_digest(login.encode(), Path(sys.argv[2]).read_bytes())


class LoginCheck(BaseAuthPlugin):  # type: ignore[misc]
    """The plug-in that accepts or refuses a connection."""

    async def authenticate(self, *, session: Session) -> bool:
        return is_welcome(session)


class Handler(amqtt.broker.BrokerProtocolHandler):  # type: ignore[misc]
    """Hangs up on a stranger at once, since amqtt would first evict its client id's holder."""

    @classmethod
    async def init_from_connect(cls, *arguments: Any) -> tuple[Any, Session]:
        handler, session = await super().init_from_connect(*arguments)
        if not is_welcome(session):
            raise MQTTError("wrong login")
        return handler, session


async def serve(port: int) -> None:
    amqtt.broker.BrokerProtocolHandler = Handler
    config = {
        "listeners": {"default": {"type": "tcp", "bind": f"127.0.0.1:{port}"}},
        "plugins": {f"{__name__}.LoginCheck": {}},
    }
    await amqtt.broker.Broker(config).start()
    print("amqtt is running", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
