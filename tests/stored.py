"""Working copies of what earlier releases stored. The READMEs in tests/fixtures say what it is."""

import getpass
import json
import shutil
import tomllib
from pathlib import Path

from click.testing import CliRunner

from fedmq.cli.group import fedmq
from fedmq_broker.admin import certificates

FIXTURES = Path(__file__).parent / "fixtures"
FANS = ["--dataset=fans.csv", "--label=state", "--group=fan", "--model=mlp"]


def working_copies(*names):
    """Copy folders such as `v2/finished` into the current one, beside the data that they name."""
    for file in (*FIXTURES.glob("v*/*.csv"), FIXTURES / "v2/net.py"):
        shutil.copy(file, ".")
    return [shutil.copytree(FIXTURES / name, Path(Path(name).name)) for name in names]


def output_of(*arguments):
    """Run a command in this process, which is quicker than starting one."""
    result = CliRunner().invoke(fedmq, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def ledger_of(folder):
    return json.loads(output_of("ledger", folder, "--format=json"))["entries"]


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def restore_testbed(version, folder, port):
    """Put a stored testbed in `folder`, with new keys in the places of those that it had."""
    shutil.copytree(FIXTURES / version / "lab", folder)
    authority = certificates.new_authority()
    _write_identity(folder / "ca/ca", authority)
    broker = certificates.for_broker(authority, ["127.0.0.1"], None)
    _write_identity(folder / "broker/broker", broker)
    (folder / "broker/ca.crt").write_bytes(authority.certificate_pem)
    (folder / "broker/revoked.crl").write_bytes(certificates.revocation_list(authority, []))

    changes = {"8883": str(port), "/srv/lab": str(folder)}
    changes["user fedmq"] = f"user {getpass.getuser()}"
    homes = {"@aggregator": "aggregator", "@monitor": "aggregator/monitor"}
    for member in tomllib.loads((folder / "testbed.toml").read_text())["members"]:
        home = folder / homes.get(member["name"], f"devices/{member['name']}")
        identity = certificates.for_device(authority, member["name"])
        _write_identity(home / "device", identity)
        (home / "ca.crt").write_bytes(authority.certificate_pem)
        changes[member["token"]] = identity.serial
    for file in (*folder.rglob("*.toml"), folder / "broker/mosquitto.conf"):
        text = file.read_text()
        for old, new in changes.items():
            text = text.replace(old, new)
        file.write_text(text)


def _write_identity(stem, identity):
    stem.parent.mkdir(exist_ok=True)
    stem.with_suffix(".crt").write_bytes(identity.certificate_pem)
    stem.with_suffix(".key").write_bytes(identity.key_pem)
