"""`fedmq-edge`: the client for a device without PyTorch."""

import sys

import click

from fedmq_client.cli.doctor import DOCTOR_COMMAND
from fedmq_shared import __version__
from fedmq_shared.cli.options import SettingsCommand
from fedmq_shared.cli.program import run_program
from fedmq_shared.config.roles import SMALL_CLIENT
from fedmq_shared.config.settings import Settings

_COMMON = ("broker", "credentials", "name", "dataset", "label", "out", "stay", "min_battery")


def client(settings: Settings) -> None:
    """Run one client. The aggregator sends it the model, and tells it how to train.

    `fedmq-edge doctor` checks the way to the broker.

    \b
    Example: fedmq-edge --broker mqtt://lab.local --dataset log.csv --out state --stay
    """
    from fedmq_client.runtime.joining import join

    join(settings)


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] == ["doctor"]:
        return run_program(DOCTOR_COMMAND, "fedmq-edge doctor", arguments[1:])
    command = SettingsCommand(client, SMALL_CLIENT, _COMMON, ignored=("device",))
    command.context_settings["help_option_names"] = ["-h", "--help"]
    click.version_option(__version__)(command)
    return run_program(command, "fedmq-edge", arguments[arguments[:1] == ["client"] :])
