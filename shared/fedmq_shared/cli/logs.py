"""Where the command line's messages go: progress to stdout and problems to stderr."""

import json
import logging
import sys
from datetime import UTC, datetime

import click

log = logging.getLogger("fedmq")

_COLOURS = {"pass": "green", "warn": "yellow", "FAIL": "red"}


class _JsonLines(logging.Formatter):
    """Formats a record as one JSON object, with any `facts` that it was logged with."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        return json.dumps(line | getattr(record, "facts", {}))


def log_to_terminal() -> None:
    progress, problems = logging.StreamHandler(sys.stdout), logging.StreamHandler(sys.stderr)
    progress.addFilter(lambda record: record.levelno < logging.WARNING)
    problems.setLevel(logging.WARNING)
    log.handlers = [progress, problems]
    log.setLevel(logging.INFO)
    log.propagate = False  # Opacus gives the root logger a handler
    if hasattr(sys.stdout, "reconfigure"):  # α, β and γ are not in every locale
        sys.stdout.reconfigure(errors="replace")


def show_verdict(verdict: str, text: str) -> None:
    click.echo(f"{click.style(verdict, fg=_COLOURS[verdict])}  {text}")


def _set_format(_: click.Context, __: click.Parameter, form: str | None) -> None:
    for handler in log.handlers:
        handler.setFormatter(_JsonLines() if form == "json" else None)


LOG_FORMAT = click.Option(
    ["--log-format"],
    type=click.Choice(["text", "json"]),
    envvar="FEDMQ_LOG_FORMAT",
    expose_value=False,
    callback=_set_format,
    help="json writes one object a line. [text]",
)
