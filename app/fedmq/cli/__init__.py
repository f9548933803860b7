"""The command line. Commands import what they need when they run, so `--help` is quick."""

from fedmq.cli.group import fedmq
from fedmq_shared.cli.program import run_program


def main() -> None:
    run_program(fedmq, "fedmq")
