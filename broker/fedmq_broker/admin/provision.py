"""Writes a testbed's folder: its CA, the broker's files, and credentials for each participant.

testbed.toml is the record. The broker's files are made from it afresh each time.
"""

import getpass
import ipaddress
import re
import secrets
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import AfterValidator, Field

from fedmq_broker.admin import certificates, templates
from fedmq_broker.admin.certificates import Identity
from fedmq_broker.local.broker import find_mosquitto
from fedmq_broker.local.mosquitto_config import password_hash
from fedmq_broker.mqtt import endpoint
from fedmq_shared.config import specs
from fedmq_shared.config.loading import DEVICE_FILE, checked, read_toml, write_toml
from fedmq_shared.config.settings import Group
from fedmq_shared.errors import InputError
from fedmq_shared.protocol.topics import AGGREGATOR, MONITOR, Topics
from fedmq_shared.storage import replacing, sole_use_of

RECORD = "testbed.toml"
MONITOR_FOLDER, UPSTREAM_FOLDER = "monitor", "upstream"  # in the aggregator's
CONFIG = Path("broker", "mosquitto.conf")


def _host(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,251}[A-Za-z0-9])?", text):
        return str(ipaddress.ip_address(text))
    return text


class Login(Group):
    """One participant's way in to the broker."""

    name: specs.Name | Literal["@aggregator", "@monitor"]
    token: str = Field(pattern=r"^[\w$+/=]+$")
    """Its certificate's serial number, or its password's hash."""
    username: str | None = Field(default=None, pattern=r"^@?[\w.~-]+$")
    """Its certificate's common name, where that is not `name`."""


class Testbed(Group):
    """The content of testbed.toml."""

    format: Literal[1] = 1
    host: tuple[Annotated[str, AfterValidator(_host)], ...]
    port: int = Field(8883, gt=0, lt=2**16)
    login: Literal["certificate", "password"] = "certificate"
    federation: specs.Name = "default"
    members: tuple[Login, ...] = ()
    revoked: tuple[Annotated[str, Field(pattern="^[0-9a-f]+$")], ...] = ()

    @property
    def url(self) -> str:
        return str(endpoint.Endpoint(self.host[0], self.port, tls=True))

    @property
    def devices(self) -> list[str]:
        return [member.name for member in self.members if not member.name.startswith("@")]

    @property
    def listener(self) -> str:
        """Mosquitto's listener: on loopback alone, unless some host is elsewhere."""
        local = all(host == "localhost" or host.startswith("127.") for host in self.host)
        address = "127.0.0.1" if self.host[0] == "localhost" else self.host[0]
        return f"{self.port} {address}" if local else str(self.port)


def home_of(folder: Path, name: str) -> Path:
    own = {AGGREGATOR: Path("aggregator"), MONITOR: Path("aggregator", MONITOR_FOLDER)}
    return folder / own.get(name, Path("devices", name))


def provision(
    folder: Path, changes: Mapping[str, Any], add: Sequence[str] = (), revoke: Sequence[str] = ()
) -> Testbed:
    """Create or update a testbed. A name that is revoked and added gets new credentials."""
    folder = folder.resolve()
    testbed = _validated(folder, changes, add, revoke)
    with sole_use_of(folder):
        folder.chmod(0o700)
        signer = _authority(folder)
        members = {m.name: m for m in testbed.members if m.name not in revoke}
        serials = [m.token for m in testbed.members if m.name in revoke and "$" not in m.token]
        testbed = _save_record(folder, testbed, members, (*testbed.revoked, *serials))
        for name in revoke:
            shutil.rmtree(home_of(folder, name), ignore_errors=True)
        for name in (AGGREGATOR, MONITOR, *add):
            if name not in members:
                members[name] = _issue(folder, name, testbed, signer)
        testbed = _save_record(folder, testbed, members, testbed.revoked)
        for name in members:
            _write_home(folder, name, testbed, signer)
        _write_broker(folder, testbed, signer)
    return testbed


def provision_site(folder: Path, above: Path, name: str) -> None:
    """Make the testbed in `folder` a site of the one in `above`, where it logs in as `name`."""
    provision(above, {}, [name])
    home = home_of(folder.resolve(), AGGREGATOR)
    upstream = home / UPSTREAM_FOLDER
    shutil.copytree(
        home_of(above, name),
        upstream,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("*.service"),
    )
    _write(home / "fedmq-site.service", templates.role_unit("site", home))


def _validated(
    folder: Path, changes: Mapping[str, Any], add: Sequence[str], revoke: Sequence[str]
) -> Testbed:
    """The testbed with `changes` applied. Every check is here, before the first write."""
    if not str(folder).isprintable():
        raise InputError("The folder's name has a control character. Choose another folder.")
    old = read_toml(folder / RECORD) if (folder / RECORD).exists() else {}
    if not old and not changes.get("host"):
        raise InputError("A new testbed needs the name or address of its broker. Add --host.")
    if not old and folder.is_dir() and {p.name for p in folder.iterdir()} - {"lock", "ca"}:
        raise InputError(f"{folder} is not empty, and is no testbed. Choose another folder.")
    if old and changes.get("login", old["login"]) != old["login"]:
        raise InputError(f"{folder} uses {old['login']}s. For another login, use a new folder.")
    testbed = checked(Testbed, old | dict(changes))
    for name in add:
        try:
            specs.name(name)
        except ValueError as error:
            raise InputError(f"A device cannot be called {name!r}: {error}.") from None
    names = {*testbed.devices, *add}
    if len({name.lower() for name in names}) < len(names):
        raise InputError("Two devices' names differ only in case. Rename one.")
    if unknown := set(revoke) - set(testbed.devices):
        known = ", ".join(testbed.devices[:20]) or "none"
        raise InputError(f"{folder} has no device {min(unknown)!r} to revoke. It has: {known}.")
    return testbed


def _save_record(
    folder: Path, testbed: Testbed, members: Mapping[str, Login], revoked: tuple[str, ...]
) -> Testbed:
    testbed = testbed.model_copy(update={"members": tuple(members.values()), "revoked": revoked})
    write_toml(folder / RECORD, testbed.model_dump(mode="json", exclude_none=True))
    return testbed


def _authority(folder: Path) -> Identity:
    certificate, key = folder / "ca" / "ca.crt", folder / "ca" / "ca.key"
    if not (folder / RECORD).exists():
        signer = certificates.new_authority()
        _write(key, signer.key_pem)
        _write(certificate, signer.certificate_pem)
    try:
        return Identity.from_pem(certificate.read_bytes(), key.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the CA in {key.parent}: {error}. Restore it.") from None


def _issue(folder: Path, name: str, testbed: Testbed, signer: Identity) -> Login:
    """Write new credentials for a participant."""
    home = home_of(folder, name)
    if testbed.login == "password":
        password = secrets.token_urlsafe(24)
        _write(home / endpoint.LOGIN, f"{name}:{password}\n")
        return Login(name=name, token=password_hash(password))
    # Mosquitto reads the revocation list only at a handshake. An open connection is cut off by
    # the ACL instead, so a revoked certificate's username must never be given out again.
    username = f"{name[:47]}~{secrets.token_hex(8)}" if testbed.revoked else None
    identity = certificates.for_device(signer, username or name)
    _write(home / endpoint.CERTIFICATE, identity.certificate_pem)
    _write(home / endpoint.KEY, identity.key_pem)
    return Login(name=name, token=identity.serial, username=username)


def _write_home(folder: Path, name: str, testbed: Testbed, signer: Identity) -> None:
    home, settings = (
        home_of(folder, name),
        {"broker": testbed.url, "federation": testbed.federation},
    )
    if name == AGGREGATOR:
        _write(home / "fedmq-aggregator.service", templates.role_unit("aggregator", home))
    elif name != MONITOR:
        settings["name"] = name
        for unit, small in (("fedmq-client.service", False), ("fedmq-edge.service", True)):
            _write(home / unit, templates.role_unit("client", name, "--stay", small=small))
    _write(home / DEVICE_FILE, tomli_w.dumps(settings))
    _write(home / endpoint.AUTHORITY, signer.certificate_pem)


def _write_broker(folder: Path, testbed: Testbed, signer: Identity) -> None:
    home, passwords = folder / CONFIG.parent, testbed.login == "password"
    identity = certificates.for_broker(signer, testbed.host)
    mosquitto = find_mosquitto() or "/usr/sbin/mosquitto"
    config = templates.mosquitto_config(
        mosquitto, home, testbed.listener, getpass.getuser(), passwords=passwords
    )
    usernames = {member.name: member.username or member.name for member in testbed.members}
    files: dict[str, str | bytes] = {
        "ca.crt": signer.certificate_pem,
        "broker.crt": identity.certificate_pem,
        "broker.key": identity.key_pem,
        "acl": templates.access_list(Topics(testbed.federation), usernames),
        "fedmq-broker.service": templates.broker_unit(mosquitto, folder / CONFIG),
        CONFIG.name: config,
    }
    if passwords:
        files["passwords"] = "".join(f"{m.name}:{m.token}\n" for m in testbed.members)
    else:
        files["revoked.crl"] = certificates.revocation_list(signer, testbed.revoked)
    for name, content in files.items():
        _write(home / name, content)


def _write(file: Path, content: str | bytes) -> None:
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    with replacing(file) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)
    file.chmod(0o600)
