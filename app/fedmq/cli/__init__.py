"""The command line. Commands import what they need when they run, so `--help` is quick."""

import logging
import signal
import sys

import click

from fedmq.allocator import keep_freed_memory
from fedmq.cli import inspecting, operating, running, studying
from fedmq_shared.errors import FedmqError, InputError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="fedmq")
def fedmq() -> None:
    """Asynchronous federated learning over MQTT. Start with `fedmq demo`."""


for command in (*running.COMMANDS, *operating.COMMANDS, *inspecting.COMMANDS, *studying.COMMANDS):
    fedmq.add_command(command)


def _log_to_terminal() -> None:
    progress, problems = logging.StreamHandler(sys.stdout), logging.StreamHandler(sys.stderr)
    progress.addFilter(lambda record: record.levelno < logging.WARNING)
    problems.setLevel(logging.WARNING)
    log = logging.getLogger("fedmq")
    log.handlers = [progress, problems]
    log.setLevel(logging.INFO)
    if hasattr(sys.stdout, "reconfigure"):  # α, β and γ are not in every locale
        sys.stdout.reconfigure(errors="replace")


def main() -> None:
    _log_to_terminal()
    keep_freed_memory()
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    try:
        fedmq(prog_name="fedmq")
    except FedmqError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
