"""The text in a file's bytes, whichever usual encoding it was saved in."""

import io
import logging
from contextlib import suppress
from pathlib import Path

from fedmq_shared.errors import InputError

log = logging.getLogger("fedmq")


def decoded(content: bytes, source: Path) -> str:
    """The text of the file `source`, with plain line ends and no byte-order mark."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    if b"\0" not in content:
        with suppress(UnicodeDecodeError):
            return newlines.decode(content.decode("utf-8-sig"), final=True).rstrip("\x1a")
    import charset_normalizer  # it takes 3 MiB, and makes several copies of the text

    match = charset_normalizer.from_bytes(
        content,
        # Given more code pages, it takes a lone é or ² among numbers for another alphabet's.
        cp_isolation=["ascii", "utf_8", "utf_16", "utf_16_le", "cp1252"],
        threshold=10.0,  # tables are mostly punctuation, which it would take for noise
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise InputError(f"{source} is not text that fedmq reads. Save it as UTF-8.")
    if match.encoding not in ("ascii", "utf_8", "utf_16"):
        message = "%s is read as %s. If its words come out garbled, save it as UTF-8."
        log.warning(message, source.name, match.encoding)
    return newlines.decode(str(match), final=True).rstrip("\0\x1a")
