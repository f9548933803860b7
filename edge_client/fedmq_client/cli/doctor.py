"""The `doctor` command, which `fedmq` has too."""

from fedmq_shared.cli.logs import show_verdict
from fedmq_shared.cli.options import SettingsCommand
from fedmq_shared.config.roles import DOCTOR
from fedmq_shared.config.settings import Settings
from fedmq_shared.protocol.topics import AGGREGATOR, Address, Topics


def doctor(settings: Settings) -> None:
    """Check reach, TLS, login, ACL, packet limit and speed, as --name or else as the aggregator.

    \b
    Example: fedmq doctor --broker mqtt://lab.local --name pi-1
    """
    from fedmq_broker.admin.doctor import Doctor
    from fedmq_broker.mqtt.endpoint import Endpoint

    endpoint = Endpoint.parse(settings.broker, settings.credentials)
    address, failed = Address(Topics(settings.federation), settings.name or AGGREGATOR), False
    for verdict, check, text in Doctor(endpoint, address, settings.chunk_size).findings():
        show_verdict(verdict, f"{check:<8} {text}")
        failed |= verdict == "FAIL"
    raise SystemExit(int(failed))


DOCTOR_COMMAND = SettingsCommand(doctor, DOCTOR, ("broker", "credentials", "name"))
