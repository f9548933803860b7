"""The commands that work on a run's folder."""

import sys
from pathlib import Path
from typing import Any

import click

from fedmq.cli.options import given, option_for
from fedmq_shared.errors import InputError
from fedmq_shared.settings import TUNABLE

_RUN = click.argument("run", type=click.Path(path_type=Path))


@click.command()
@_RUN
@click.option("--format", "form", type=click.Choice(["table", "csv", "json"]), default="table")
@click.option("--client", metavar="NAME", help="Show one client only.")
@click.option("--changes", is_flag=True, help="Show each change of a weight, with its reason.")
@click.option("--verify", is_flag=True, help="Recompute the hashes; name the first altered entry.")
def ledger(run: Path, form: str, client: str | None, changes: bool, verify: bool) -> None:
    """Who gained, spent and was paid what, round by round.

    \b
    Example: fedmq ledger runs/lab --format csv
    """
    from fedmq import audit

    if verify:
        click.echo(audit.verify(run))
        return
    report = audit.statement(run, client)
    if form == "json":
        audit.write_json(report, sys.stdout)
    elif form == "csv":
        audit.write_csv(report["changes" if changes else "entries"], sys.stdout)
    else:
        (audit.write_changes if changes else audit.write_tables)(report, sys.stdout)


@click.command(params=[option_for(key, None) for key in TUNABLE])
@_RUN
def tune(run: Path, **values: Any) -> None:
    """Change thresholds and steps of a run, from its next round on. `none` lifts a budget.

    \b
    Example: fedmq tune runs/lab --budget 100kB
    """
    from fedmq.tuning import request

    if not given(values):
        raise InputError("There is nothing to change. Add a flag, such as --budget 100kB.")
    request(run, given(values))
    click.echo("It takes effect when the next round opens.")


COMMANDS = (ledger, tune)
