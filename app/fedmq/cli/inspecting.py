"""The commands that work on a run's folder."""

import sys
from pathlib import Path
from typing import Any

import click

from fedmq_shared.cli.csv_text import write_csv
from fedmq_shared.cli.options import PATH, REMOVED_OPTIONS, given, option_for
from fedmq_shared.config.settings import TUNABLE
from fedmq_shared.errors import InputError
from fedmq_shared.prediction.command import READING_OPTIONS, print_predictions
from fedmq_shared.storage.folders import check_output

_RUN = click.argument("run", type=PATH)
_MODEL = click.option(
    "--model", metavar="file.py:factory", help="Run this code, in place of the stored graph."
)


@click.command()
@_RUN
@click.option("--format", "form", type=click.Choice(["table", "csv", "json"]), default="table")
@click.option("--client", metavar="NAME", help="Show one client only.")
@click.option("--changes", is_flag=True, help="Show each change of a weight, with its reason.")
@click.option("--verify", is_flag=True, help="Check the hashes and totals; name the first fault.")
@click.option(
    "--receipts",
    type=PATH,
    multiple=True,
    metavar="FOLDER",
    help="Verify, also against the receipts in a client's --out.",
)
def ledger(
    run: Path,
    form: str,
    client: str | None,
    changes: bool,
    verify: bool,
    receipts: tuple[Path, ...],
) -> None:
    """Who gained, spent and was paid what, round by round.

    \b
    Example: fedmq ledger runs/lab --format csv
    """
    from fedmq.reporting import audit

    if verify or receipts:
        click.echo(audit.verify(run, receipts))
        return
    report = audit.statement(run, client)
    if form == "json":
        audit.write_json(report, sys.stdout)
    elif form == "csv":
        write_csv(report["changes" if changes else "entries"], sys.stdout)
    else:
        (audit.write_changes if changes else audit.write_tables)(report, sys.stdout)


@click.command(params=[*(option_for(key, None) for key in TUNABLE), *REMOVED_OPTIONS])
@_RUN
def tune(run: Path, **values: Any) -> None:
    """Change a run's prices, purse and budgets, from its next round on. `none` lifts a budget.

    \b
    Example: fedmq tune runs/lab --budget 100kB
    """
    from fedmq.runtime.tuning import request

    if not given(values):
        raise InputError("There is nothing to change. Add a flag, such as --budget 100kB.")
    request(run, given(values))
    click.echo("It takes effect when the next round opens.")


@click.command()
@_RUN
@click.option(
    "--format",
    "form",
    type=click.Choice(["safetensors", "onnx", "graph"]),
    help="graph adds to RUN what `fedmq-edge predict` needs. [by the suffix of --out]",
)
@click.option("--out", type=PATH, help="The file to write. [RUN/export.FORMAT]")
@_MODEL
def export(run: Path, form: str | None, out: Path | None, model: str | None) -> None:
    """Write the trained model, with its class names and scaling, as safetensors or ONNX.

    \b
    Example: fedmq export runs/lab --out lab.onnx
    """
    from fedmq.models import saved
    from fedmq.models.exporting.export import export

    if form == "graph":
        if out:
            raise InputError("A graph belongs in the run's folder. Leave out --out.")
        saved.add_graph(run, model)
        click.echo(f"{run} now predicts without PyTorch.")
        return
    form = form or ("onnx" if out and out.suffix.lower() == ".onnx" else "safetensors")
    out = out or run / f"export.{form}"
    check_output(out, *saved.source_files(run, model))
    export(saved.load_deployed(run, model), out, onnx=form == "onnx")
    click.echo(f"Wrote {out}.")


@click.command(params=[*READING_OPTIONS])
@_RUN
@click.argument("file", type=PATH)
@_MODEL
def predict(run: Path, file: Path, model: str | None, **reading: Any) -> None:
    """Label a table, an .npz, an image or a folder of images. It prints CSV.

    \b
    Example: fedmq predict runs/lab today.csv > labelled.csv
    """
    from fedmq.models.saved import load_predictor

    print_predictions(load_predictor(run, model), run, file, reading)


COMMANDS = (ledger, tune, export, predict)
