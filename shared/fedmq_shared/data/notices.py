"""Holds back what the readers log, so that many files, or many readings, do not repeat it."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger("fedmq")

Notices = list[logging.LogRecord]
_held: ContextVar[Notices | None] = ContextVar("held", default=None)


def _passes(notice: logging.LogRecord) -> bool:
    if (notices := _held.get()) is not None:
        notices.append(notice)
    return notices is None


@contextmanager
def held(notices: Notices) -> Iterator[None]:
    """Puts what this thread logs inside the block into `notices`, and not into the log."""
    log.addFilter(_passes)  # it is added only once
    token = _held.set(notices)
    try:
        yield
    finally:
        _held.reset(token)


def kind_of(notice: logging.LogRecord) -> tuple[object, ...]:
    """The line that logged a notice, and what it gave as `extra={"about": ...}`, if anything."""
    return notice.pathname, notice.lineno, getattr(notice, "about", None)


def say_once(by_file: Sequence[Notices]) -> None:
    """Logs each kind of notice for the first file that has it, with a count of the others."""
    files = Counter(kind for notices in by_file for kind in set(map(kind_of, notices)))
    for notices in by_file:
        for notice in notices:
            if (others := files[kind_of(notice)] - 1) > 0:
                likewise = f"Likewise in {others} more file{'s' * (others > 1)}."
                notice.msg, notice.args = f"{notice.getMessage()} {likewise}", ()
            if others >= 0:
                log.handle(notice)
        for notice in notices:
            del files[kind_of(notice)]
