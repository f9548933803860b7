"""What `fedmq` and `fedmq-edge` have in common: logging, signals and exit statuses."""

import atexit
import signal
import sys

import click

from fedmq_shared.cli import logs
from fedmq_shared.errors import FedmqError, InputError, Terminated
from fedmq_shared.machine import keep_freed_memory


def run_program(command: click.Command, name: str, arguments: list[str] | None = None) -> None:
    """Run a command with fedmq's logging, signals and exit statuses."""
    logs.log_to_terminal()
    keep_freed_memory()
    _stop_on_signals()
    try:
        command(arguments, prog_name=name)
    except FedmqError as error:
        logs.log.error("Error: %s", error)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except Terminated:
        sys.exit(128 + signal.SIGTERM)


def _stop_on_signals() -> None:
    """Make SIGTERM stop a command cleanly and quietly, and then end the process by that signal.

    To systemd and to a shell that means "stopped on request", where status 1 means a failure.
    """
    terminated = False

    def on_sigterm(*_: object) -> None:
        nonlocal terminated
        terminated = True
        raise Terminated

    def at_exit() -> None:
        if terminated:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    signal.signal(signal.SIGTERM, on_sigterm)
    atexit.register(at_exit)  # registered early, so it runs late
