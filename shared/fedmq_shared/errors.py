"""Errors, told apart by whose fault they are."""


class FedmqError(Exception):
    """A failure that one message explains: the cause, then the mend."""


class InputError(FedmqError):
    """The user's settings, data or model cannot work."""


class PeerError(FedmqError):
    """The other side sent something that breaks the protocol."""
