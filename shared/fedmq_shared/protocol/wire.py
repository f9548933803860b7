"""Encodes a message as bytes: one msgpack array of its fields in order, then the raw bodies.

A reader takes the default for a field that is missing at the end of an array, and ignores fields
past those that it knows. So a message, or a record nested in one, can gain fields at its end.
"""

from typing import Any, get_args

import msgpack
import msgspec

from fedmq_shared.errors import PeerError
from fedmq_shared.protocol.binary import Buffer, split_header
from fedmq_shared.protocol.messages import KINDS, Body, Count, Message

PROTOCOL = 2
MAX_HEADER = 4096

_CODES = {kind: code for code, kind in KINDS.items()}


class OtherProtocol(PeerError):
    """The peer runs a release of fedmq that speaks another version of the protocol."""

    def __init__(self, version: int) -> None:
        behind = "it" if version < PROTOCOL else "this machine"
        super().__init__(
            f"it speaks protocol {version}, and this machine {PROTOCOL}; upgrade fedmq on {behind}"
        )


class _Form:
    """Which fields of a kind of message are bodies or nested records, and the header's types."""

    def __init__(self, kind: Any) -> None:
        hints = kind.__annotations__
        self.code = _CODES[kind]
        self.bodies = [at for at, hint in enumerate(hints.values()) if hint is Body]
        self.nested_lengths = {
            at: len(option._fields)
            for at, hint in enumerate(hints.values())
            for option in (hint, *get_args(hint))
            if hasattr(option, "_fields")
        }
        fields = []
        for name, hint in hints.items():
            default = kind._field_defaults.get(name, msgspec.NODEFAULT)
            if hint is Body:  # in the header, a body is its length
                hint, default = Count, 0 if default == b"" else default
            fields.append((name, hint, default))
        self.header = msgspec.defstruct(kind.__name__, fields, array_like=True)


_FORMS = {kind: _Form(kind) for kind in _CODES}


def encode(message: Message) -> bytes:
    form, values, bodies = _FORMS[type(message)], _as_array(message), []
    for at in form.nested_lengths:
        if at < len(values) and values[at] is not None:
            values[at] = _as_array(values[at])
    for at in form.bodies:
        if at < len(values):
            bodies.append(values[at])
            values[at] = len(values[at])
    header = msgpack.packb([PROTOCOL, form.code, *values], use_single_float=True)
    return b"".join([header, *bodies])


def _as_array(record: Any) -> list[Any]:
    """A record's fields, without those at the end that have their default."""
    values = list(record)
    for default in reversed(record._field_defaults.values()):
        if values[-1] != default:
            break
        values.pop()
    return values


def decode(payload: Buffer) -> Message:
    """The message in `payload`. Its bodies are views, not copies."""
    header, rest = split_header(payload, MAX_HEADER)
    version, code = (*header[:2], None, None)[:2]
    if version != PROTOCOL and isinstance(version, int):
        raise OtherProtocol(version)
    if not (isinstance(version, int) and isinstance(code, int) and code in KINDS):
        raise PeerError("the kind of message is unknown")
    kind = KINDS[code]
    values = _checked(header[2:], kind)
    for at in _FORMS[kind].bodies:
        length = values[at]
        if length > len(rest):
            raise PeerError(f"{kind.__name__}.{kind._fields[at]} is cut short")
        values[at], rest = rest[:length], rest[length:]
    return kind._make(values)


def _checked(fields: list[Any], kind: type[Message]) -> list[Any]:
    """A value of the right type for each field of `kind`."""
    form = _FORMS[kind]
    for at, length in form.nested_lengths.items():
        if at < len(fields) and isinstance(fields[at], list):
            del fields[at][length:]
    try:
        header = msgspec.convert(fields, form.header, builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$[")
        field = f".{kind._fields[int(path.partition(']')[0])]}" if path else ""
        raise PeerError(f"{kind.__name__}{field}: {problem[:200]}") from None
    return list(msgspec.structs.astuple(header))
