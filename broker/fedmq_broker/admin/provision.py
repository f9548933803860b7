"""Writes a testbed's folder: its CA, the broker's files, and credentials for each participant.

testbed.toml is the record. The broker's files are made from it afresh each time.
"""

import getpass
import ipaddress
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import AfterValidator, Field

from fedmq_broker.admin import certificates, templates
from fedmq_broker.admin.certificates import Identity
from fedmq_broker.admin.own_files import Files, OwnFiles, read
from fedmq_broker.admin.templates import PREDICTOR, READER
from fedmq_broker.local.broker import find_mosquitto
from fedmq_broker.local.mosquitto_config import password_hash
from fedmq_broker.mqtt import endpoint
from fedmq_shared.config import specs
from fedmq_shared.config.checking import checked
from fedmq_shared.config.loading import DEVICE_FILE
from fedmq_shared.config.settings import Group
from fedmq_shared.config.toml_files import read_toml, write_toml
from fedmq_shared.errors import InputError
from fedmq_shared.protocol.signatures import KEY_BYTES, Signer
from fedmq_shared.protocol.topics import AGGREGATOR, MONITOR, Topics
from fedmq_shared.storage.folders import sole_use_of
from fedmq_shared.user_state import PRIVATE_KEY_FILE, PUBLIC_KEY_FILE, read_key, users_key

RECORD = "testbed.toml"
MONITOR_FOLDER, UPSTREAM_FOLDER = "monitor", "upstream"  # in the aggregator's
CONFIG = Path("broker", "mosquitto.conf")
_MAX_COMMON_NAME = 64
_HOME_FILES = (
    *(endpoint.AUTHORITY, endpoint.CERTIFICATE, endpoint.KEY, endpoint.LOGIN, DEVICE_FILE),
    PUBLIC_KEY_FILE,
    *(f"fedmq-{role}.service" for role in ("aggregator", "client", "edge", "site")),
)


def _host(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,251}[A-Za-z0-9])?", text):
        return str(ipaddress.ip_address(text))
    return text


class Login(Group):
    """One participant's way in to the broker."""

    name: specs.Name | Annotated[str, Field(pattern=r"^@[\w.-]+$")]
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
    def names(self) -> list[str]:
        return [member.name for member in self.members]

    @property
    def devices(self) -> list[str]:
        return [name for name in self.names if not name.startswith("@")]

    @property
    def listener(self) -> str:
        """Mosquitto's listener: on loopback alone, unless some host is elsewhere."""
        local = all(host == "localhost" or host.startswith("127.") for host in self.host)
        address = "127.0.0.1" if self.host[0] == "localhost" else self.host[0]
        return f"{self.port} {address}" if local else str(self.port)

    def without(self, names: Sequence[str]) -> "Testbed":
        """The testbed once these members are revoked."""
        names = [*names, *(PREDICTOR + name for name in names)]
        members = tuple(member for member in self.members if member.name not in names)
        revoked = self.revoked
        if self.login == "certificate":
            revoked += tuple(member.token for member in self.members if member.name in names)
        return self.model_copy(update={"members": members, "revoked": revoked})


def home_of(folder: Path, name: str) -> Path:
    own = {AGGREGATOR: Path("aggregator"), MONITOR: Path("aggregator", MONITOR_FOLDER)}
    own[READER] = Path("reader")
    if name.startswith(PREDICTOR):
        return home_of(folder, name.removeprefix(PREDICTOR)) / endpoint.PREDICTIONS_FOLDER
    return folder / own.get(name, Path("devices", name))


def provision(
    folder: Path, changes: Mapping[str, Any], add: Sequence[str] = (), revoke: Sequence[str] = ()
) -> Testbed:
    """Create or update a testbed. A name that is revoked and added gets new credentials."""
    folder = folder.resolve()
    testbed = _validated(folder, changes, add, revoke)
    with sole_use_of(folder):
        folder.chmod(0o700)
        if not (folder / RECORD).exists():
            _save_record(folder, testbed)  # first, so that the same command can finish the job
        own = OwnFiles(folder)
        signer, files = _authority(folder / "ca", testbed)
        if testbed.members and not own.is_listed:
            own.adopt(_written_before_the_list(folder, testbed, signer))

        signing_key, key_file = _signing_key(home_of(folder, AGGREGATOR), testbed)
        files |= key_file
        public_key = Signer(signing_key, testbed.federation).public_key
        testbed = testbed.without(revoke)
        predictors = [PREDICTOR + name for name in (*testbed.devices, *add)]
        for name in (AGGREGATOR, MONITOR, *add, READER, *predictors):
            if name not in testbed.names:
                login, secret_files = _issue(home_of(folder, name), name, testbed, signer)
                testbed = testbed.model_copy(update={"members": (*testbed.members, login)})
                files |= secret_files
        for name in testbed.names:
            files |= _home_files(home_of(folder, name), name, testbed, signer, public_key)
        broker_files = _broker_files(folder / CONFIG.parent, testbed, signer, own)

        # The record lists only credentials that exist, and the broker admits only what it lists.
        own.check(broker_files)
        own.write(files)
        _save_record(folder, testbed)
        own.write(broker_files)
        for name in set(revoke) - set(add):
            own.remove(home_of(folder, PREDICTOR + name))
            own.remove(home_of(folder, name))
    return testbed


def provision_site(folder: Path, above: Path, name: str) -> None:
    """Make the testbed in `folder` a site of the one in `above`, where it logs in as `name`."""
    provision(above, {}, [name])
    home = home_of(folder.resolve(), AGGREGATOR)
    files = _placed(home, {"fedmq-site.service": templates.role_unit("site", home)})
    for file in home_of(above, name).iterdir():
        if file.is_file() and file.suffix != ".service":
            files[home / UPSTREAM_FOLDER / file.name] = read(file)
    with sole_use_of(folder):
        OwnFiles(folder).write(files)


def _validated(
    folder: Path, changes: Mapping[str, Any], add: Sequence[str], revoke: Sequence[str]
) -> Testbed:
    """The testbed with `changes` applied. Every check is here, before the first write."""
    if not str(folder).isprintable():
        raise InputError("The folder's name has a control character. Choose another folder.")
    old = read_toml(folder / RECORD) if (folder / RECORD).exists() else {}
    if not old and not changes.get("host"):
        raise InputError("A new testbed needs the name or address of its broker. Add --host.")
    if not old and folder.is_dir() and (found := _first_entry(folder)):
        raise InputError(
            f"{folder} holds {found}, but no testbed's record. Choose an empty folder, or "
            f"restore its {RECORD}."
        )
    if "login" in old and changes.get("login", old["login"]) != old["login"]:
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


def _first_entry(folder: Path) -> str | None:
    """The name of something in `folder`, other than an empty lock file."""
    entries = (path for path in folder.iterdir() if path.name != "lock" or path.lstat().st_size)
    return min((path.name for path in entries), default=None)


def _save_record(folder: Path, testbed: Testbed) -> None:
    write_toml(folder / RECORD, testbed.model_dump(mode="json", exclude_none=True))


def _authority(home: Path, testbed: Testbed) -> tuple[Identity, Files]:
    """The CA and, if it is new, its files."""
    if not testbed.members and not (home / "ca.crt").exists():
        signer = certificates.new_authority()
        return signer, _placed(home, {"ca.key": signer.key_pem, "ca.crt": signer.certificate_pem})
    try:
        return Identity.from_pem(read(home / "ca.crt"), read(home / "ca.key")), {}
    except (ValueError, TypeError) as error:
        raise InputError(f"Cannot read the CA in {home}: {error}. Restore it.") from None


def _signing_key(home: Path, testbed: Testbed) -> tuple[bytes, Files]:
    """The aggregator's private key and, if it is new, its file."""
    if key := read_key(home / PRIVATE_KEY_FILE):
        return key, {}
    # A testbed that has run without one has signed with its user's, which its devices now trust.
    key = users_key() if testbed.members else secrets.token_bytes(KEY_BYTES)
    return key, _placed(home, {PRIVATE_KEY_FILE: f"{key.hex()}\n"})


def _written_before_the_list(folder: Path, testbed: Testbed, signer: Identity) -> Iterator[Path]:
    """Our files in a testbed from a release that kept no list of them."""
    homes = [home_of(folder, name) for name in testbed.names]
    for home in (*homes, home_of(folder, AGGREGATOR) / UPSTREAM_FOLDER):
        yield from (home / name for name in _HOME_FILES)
    broker = folder / CONFIG.parent
    for name in (CONFIG.name, "acl", "ca.crt", "fedmq-broker.service", "passwords", "revoked.crl"):
        yield broker / name
    certificate = broker / "broker.crt"
    if certificate.is_file() and signer.has_issued(read(certificate)):
        yield from (certificate, broker / "broker.key")


def _issue(home: Path, name: str, testbed: Testbed, signer: Identity) -> tuple[Login, Files]:
    """New credentials for a participant."""
    if testbed.login == "password":
        password = secrets.token_urlsafe(24)
        files = _placed(home, {endpoint.LOGIN: f"{name}:{password}\n"})
        return Login(name=name, token=password_hash(password)), files
    # Mosquitto reads the revocation list only at a handshake. An open connection is cut off by
    # the ACL instead, so a revoked certificate's username must never be given out again.
    needs_another = testbed.revoked or len(name) > _MAX_COMMON_NAME
    username = f"{name[:47]}~{secrets.token_hex(8)}" if needs_another else None
    device = certificates.for_device(signer, username or name)
    pems = {endpoint.CERTIFICATE: device.certificate_pem, endpoint.KEY: device.key_pem}
    return Login(name=name, token=device.serial, username=username), _placed(home, pems)


def _home_files(
    home: Path, name: str, testbed: Testbed, signer: Identity, public_key: bytes
) -> Files:
    settings = {"broker": testbed.url, "federation": testbed.federation}
    files: dict[str, str | bytes] = {endpoint.AUTHORITY: signer.certificate_pem}
    if name == AGGREGATOR:
        files["fedmq-aggregator.service"] = templates.role_unit("aggregator", home)
    elif name in testbed.devices:
        settings["name"] = name
        files[PUBLIC_KEY_FILE] = f"{public_key.hex()}\n"
        for unit, small in (("fedmq-client.service", False), ("fedmq-edge.service", True)):
            files[unit] = templates.role_unit("client", name, "--stay", small=small)
    files[DEVICE_FILE] = tomli_w.dumps(settings)
    return _placed(home, files)


def _broker_files(home: Path, testbed: Testbed, signer: Identity, own: OwnFiles) -> Files:
    passwords = testbed.login == "password"
    key_file = home / "broker.key"
    key_pem = read(key_file) if key_file in own else None
    identity = certificates.for_broker(signer, testbed.host, key_pem)
    mosquitto = find_mosquitto() or "/usr/sbin/mosquitto"
    config = templates.mosquitto_config(
        mosquitto, home, testbed.listener, getpass.getuser(), passwords=passwords
    )
    usernames = {member.name: member.username or member.name for member in testbed.members}
    files: dict[str, str | bytes] = {
        "ca.crt": signer.certificate_pem,
        "broker.crt": identity.certificate_pem,
        key_file.name: identity.key_pem,
        "acl": templates.access_list(Topics(testbed.federation), usernames),
        "fedmq-broker.service": templates.broker_unit(mosquitto, home / CONFIG.name),
        CONFIG.name: config,
    }
    if passwords:
        files["passwords"] = "".join(f"{m.name}:{m.token}\n" for m in testbed.members)
    else:
        files["revoked.crl"] = certificates.revocation_list(signer, testbed.revoked)
    return _placed(home, files)


def _placed(home: Path, files: Mapping[str, str | bytes]) -> Files:
    return {
        home / name: content.encode() if isinstance(content, str) else content
        for name, content in files.items()
    }
