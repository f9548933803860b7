"""The commands that set a testbed up and check it."""

import shlex
import sys
from pathlib import Path
from typing import Any

import click

from fedmq_client.cli.doctor import DOCTOR_COMMAND
from fedmq_shared.cli.options import PATH, SettingsCommand, given
from fedmq_shared.config.loading import DEVICE_FILE
from fedmq_shared.config.roles import Role
from fedmq_shared.config.settings import Settings
from fedmq_shared.errors import InputError
from fedmq_shared.protocol.topics import Topics

ROLL_CALL_SECONDS = 3.0
_LOGIN = ("broker", "credentials", "federation")
_APPARMOR_PROFILE = Path("/etc/apparmor.d/mosquitto")


@click.command()
@click.argument("folder", type=PATH)
@click.option("--host", multiple=True, help="The broker's name or address, as devices reach it.")
@click.option("--device", multiple=True, metavar="NAME", help="Add a device. Repeatable.")
@click.option("--revoke", multiple=True, metavar="NAME", help="Shut a device out. Repeatable.")
@click.option("--port", type=int, help="The broker's port. [8883]")
@click.option("--login", type=click.Choice(["certificate", "password"]), help="[certificate]")
@click.option("--federation", metavar="NAME", help="[default]")
@click.option("--site-of", type=PATH, metavar="TESTBED", help="Make this a site of that testbed.")
def provision(
    folder: Path,
    device: tuple[str, ...],
    revoke: tuple[str, ...],
    site_of: Path | None,
    **changes: Any,
) -> None:
    """Write or update a testbed: CA, Mosquitto's files, credentials and systemd units.

    \b
    Example: fedmq provision testbed --host lab.local --device pi-1 --device pi-2
    """
    from fedmq_broker.admin import provision as provisioning
    from fedmq_broker.local.broker import APPARMOR_HINT

    is_new = not (folder / provisioning.RECORD).exists()
    if site_of and not (site_of / provisioning.RECORD).is_file():
        raise InputError(f"{site_of} is no testbed. Provision it first.")
    testbed = provisioning.provision(folder, given(changes), device, revoke)
    if site_of:
        provisioning.provision_site(folder, site_of, folder.resolve().name)
        click.echo(
            f"It is the site {folder.resolve().name} of {site_of}, whose broker must reload."
        )
    click.echo(f"{folder} is a testbed at {testbed.url} with {len(testbed.devices)} devices.")
    for name in device:
        click.echo(f"Copy {provisioning.home_of(folder, name)} to that device, and to no other.")
    if is_new:
        if _APPARMOR_PROFILE.exists():
            click.echo(APPARMOR_HINT)
        config, own = (shlex.quote(str(folder / p)) for p in (provisioning.CONFIG, "aggregator"))
        click.echo(f"Start the broker:     mosquitto -c {config}")
        role = "site" if site_of else "aggregator"
        click.echo(f"{f'Then the {role}:':<22}fedmq {role} --credentials {own}")
    else:
        click.echo(
            "Nothing changes until the broker reloads: send it SIGHUP, or "
            "`systemctl --user reload fedmq-broker`. A new --port takes a restart."
        )


def devices(settings: Settings) -> None:
    """Show which devices are connected, and what each is doing, during a run or between runs.

    \b
    Example: fedmq devices --credentials testbed/aggregator
    """
    from fedmq.reporting.tabulate import print_table
    from fedmq_aggregator.records import by_number
    from fedmq_broker.admin.provision import MONITOR_FOLDER
    from fedmq_broker.admin.roll_call import roll_call
    from fedmq_broker.mqtt.endpoint import Endpoint

    login = settings.credentials
    if login and (login / DEVICE_FILE).is_file():  # its own login would evict a running aggregator
        login = login / MONITOR_FOLDER
        if not login.is_dir():
            raise InputError(
                f"There is no {login}. Give the aggregator's --credentials; for an older testbed, "
                "run `fedmq provision` again and reload the broker."
            )
    endpoint = Endpoint.parse(settings.broker, login)
    found = roll_call(endpoint, Topics(settings.federation), ROLL_CALL_SECONDS)
    rows = [{"device": n} | found[n]._asdict() for n in sorted(found, key=by_number)]
    if not rows:
        click.echo(f"No device answers in the federation {settings.federation!r} at {endpoint}.")
        return
    columns = ("device", "version", "engine", "examples", "state")
    print_table(rows, dict(zip(columns, columns, strict=True)), sys.stdout)


COMMANDS = (
    provision,
    DOCTOR_COMMAND,
    SettingsCommand(devices, Role("a roll call", frozenset(_LOGIN)), _LOGIN),
)
