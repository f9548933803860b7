"""How much of a table may be damaged, and what is said of the lines that are left out."""

import re
from collections.abc import Sequence
from pathlib import Path

from fedmq_shared.data.notices import log
from fedmq_shared.errors import InputError

MAX_DAMAGED = 0.05  # with more, the cause is no accident
CUT_SHORT = "%s: the last line, %d, is cut short, and is left out."
_PLAIN = bytes(range(32, 128)) + b"\t\n\r\x1a"
_NO_TEXT = "\0-\x08\x0e-\x19\udc81\udc8d\udc8f\udc90\udc9d\udcff"


class TooFewRows(InputError):
    """A table has too few rows yet for an example."""


class NoRows(TooFewRows):
    """A table has no row yet."""


class NoLabels(InputError):
    """A table has rows, but none with a label."""


def is_accident(damaged: int, total: int, *, growing: bool) -> bool:
    """Whether so few are damaged that the rest can be trusted. A young log may have one."""
    return damaged <= max(MAX_DAMAGED * total, growing and total > 1)


def left_out(path: Path, lines: Sequence[int], what: str) -> None:
    if lines:
        note = "%s: %s, such as line %d, are left out: %d."
        log.warning(note, path.name, what, lines[0], len(lines), extra={"about": what})


def without_noise(path: Path, content: bytes) -> bytes:
    """Empties the lines that a power cut or a noisy wire has filled with bytes of no text."""
    unusual = content.translate(None, _PLAIN).decode(errors="surrogateescape")
    if not re.search(f"[{_NO_TEXT}\udc80-\udcff]", unusual):
        return content
    lines = [line.decode(errors="surrogateescape") for line in content.splitlines()]
    has_letters = any(not line.isascii() and line[1:].isprintable() for line in lines)
    noise = re.compile(f"[{_NO_TEXT}\udc80-\udcff]" if has_letters else f"[{_NO_TEXT}]")
    noisy = [at for at, line in enumerate(lines) if noise.search(line)]
    if not noisy or 2 * len(noisy) >= sum(map(bool, lines)):  # then they are no accident
        return content
    left_out(path, [at + 1 for at in noisy], "lines that are not text")
    whole = content.splitlines(keepends=True)
    for at in noisy:
        whole[at] = b"\r\n"
    return b"".join(whole)
