"""Where a broker is, and how to log in to it."""

from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from fedmq_shared.errors import InputError

_PORTS = {"mqtt": 1883, "mqtts": 8883}


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    tls: bool = False
    username: str | None = None
    password: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str | None) -> "Endpoint":
        if url is None:
            raise InputError("There is no broker to connect to. Add --broker mqtt://host:port.")
        try:
            parts = urlsplit(url if "://" in url else f"mqtt://{url}")
            if parts.scheme in _PORTS and parts.hostname and parts.port != 0:
                parts.hostname.encode("idna")
                return cls(
                    parts.hostname,
                    parts.port or _PORTS[parts.scheme],
                    parts.scheme == "mqtts",
                    parts.username and unquote(parts.username),
                    parts.password and unquote(parts.password),
                )
        except ValueError:
            pass
        # The URL is not repeated, since it may hold a password.
        raise InputError("--broker is not a broker's URL. Write mqtt://host:port or mqtts://host.")

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'mqtts' if self.tls else 'mqtt'}://{host}:{self.port}"
