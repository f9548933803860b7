"""A testbed's certificate authority."""

import ipaddress
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

# A Pi has no clock until it is on the network, so dates must never be what locks it out.
_VALID_FROM, _VALID_UNTIL = datetime(1969, 12, 30, tzinfo=UTC), datetime(2099, 1, 1, tzinfo=UTC)
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class Identity:
    """A certificate and its private key."""

    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def from_pem(cls, certificate: bytes, key: bytes) -> Self:
        return cls(x509.load_pem_x509_certificate(certificate), _key_from(key))

    def has_issued(self, certificate_pem: bytes) -> bool:
        try:
            certificate = x509.load_pem_x509_certificate(certificate_pem)
            certificate.verify_directly_issued_by(self.certificate)
        except (ValueError, TypeError, InvalidSignature):
            return False
        return True

    @property
    def serial(self) -> str:
        return f"{self.certificate.serial_number:x}"

    @property
    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(_PEM)

    @property
    def key_pem(self) -> bytes:
        plain = serialization.NoEncryption()
        return self.key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, plain)


def new_authority() -> Identity:
    return _issue("fedmq testbed CA", None, [])


def for_broker(authority: Identity, hosts: Sequence[str], key_pem: bytes | None) -> Identity:
    """A certificate for these hosts, on the key that the broker has, or else on a new one."""
    names = x509.SubjectAlternativeName(map(_alternative_name, hosts))
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    return _issue(
        "fedmq broker", authority, [names, usage], _key_from(key_pem) if key_pem else None
    )


def for_device(authority: Identity, username: str) -> Identity:
    """A certificate for client authentication alone, so that a device cannot pose as the broker."""
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
    return _issue(username, authority, [usage])


def revocation_list(authority: Identity, serials: Iterable[str]) -> bytes:
    revoked = [
        x509.RevokedCertificateBuilder(int(serial, 16), _VALID_FROM).build() for serial in serials
    ]
    builder = x509.CertificateRevocationListBuilder(
        authority.certificate.subject, _VALID_FROM, _VALID_UNTIL, revoked_certificates=revoked
    )
    return builder.sign(authority.key, hashes.SHA256()).public_bytes(_PEM)


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _key_from(pem: bytes) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem, None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("the key is of another kind")
    return key


def _issue(
    name: str,
    authority: Identity | None,
    extensions: list[x509.ExtensionType],
    key: ec.EllipticCurvePrivateKey | None = None,
) -> Identity:
    """A new certificate, signed by `authority`, or else a self-signed CA."""
    key = key or ec.generate_private_key(ec.SECP256R1())
    signs = authority is None
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    issuer, signer = (authority.certificate.subject, authority.key) if authority else (subject, key)
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), _VALID_FROM, _VALID_UNTIL
    )
    usage = x509.KeyUsage(True, False, False, False, False, signs, signs, False, False)
    for critical in (x509.BasicConstraints(signs, 0 if signs else None), usage):
        builder = builder.add_extension(critical, critical=True)
    for extension in (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        *extensions,
    ):
        builder = builder.add_extension(extension, critical=False)
    return Identity(builder.sign(signer, hashes.SHA256()), key)
