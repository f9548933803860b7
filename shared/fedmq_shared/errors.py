"""The errors that fedmq raises, told apart by whose fault they are."""


class FedmqError(Exception):
    """A failure that one message explains: the cause, then the fix."""


class InputError(FedmqError):
    """The user's settings, data or model cannot work. A command exits with status 2."""


class PeerError(FedmqError):
    """The other side sent something that breaks the protocol. It never stops a run."""


class OutOfMemory(FedmqError):
    """A step would not fit this device's memory. The trainer can still be used."""


class Terminated(BaseException):
    """A command got SIGTERM. Like `KeyboardInterrupt`, it passes every `except Exception`."""
