"""The coordinator's TLS certificates, and the keys by which it knows each site."""

import datetime
import ipaddress
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.base.textfiles import read_text

AUTHORITY_DAYS, SERVER_DAYS = 3650, 825
_AUTHORITY = "fl-debias authority"


def make_authority(certificate: Path, key_file: Path) -> None:
    key = _new_key(key_file, PrivateFormat.PKCS8)
    signs_certificates = x509.KeyUsage(
        key_cert_sign=True,
        crl_sign=True,
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        _builder(_AUTHORITY, key, AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True)
    )
    storage.write_bytes(certificate, builder.sign(key, hashes.SHA384()).public_bytes(Encoding.PEM))


def make_server_certificate(
    certificate: Path, key_file: Path, host: str, authority_key: Path
) -> None:
    """It also names loopback, where the proxy and the operator reach the SuperLink."""
    authority = serialization.load_pem_private_key(authority_key.read_bytes(), None)
    assert isinstance(authority, ec.EllipticCurvePrivateKey)
    names = map(_alternative_name, dict.fromkeys((host, "localhost", "127.0.0.1")))
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key())
    builder = (
        _builder("fl-debias coordinator", _new_key(key_file, PrivateFormat.PKCS8), SERVER_DAYS)
        .add_extension(x509.SubjectAlternativeName(list(names)), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(issuer, critical=False)
    )
    signed = builder.sign(authority, hashes.SHA384())
    storage.write_bytes(certificate, signed.public_bytes(Encoding.PEM))


def make_node_key(key_file: Path) -> str:
    """Returns the public half."""
    if key_file.exists():
        raise UserError(f"{key_file} already exists, and a key is never overwritten.")
    return _public_text(_new_key(key_file, PrivateFormat.OpenSSH).public_key())


def read_public_key(path: Path) -> str:
    text = read_text(path, 1 << 16).strip()
    if "PRIVATE KEY" in text:
        raise UserError(f"{path} is a private key. A site hands over only its .pub file.")
    kind, _, rest = text.partition(" ")
    # Mail programs wrap the line, and a comment may follow the key.
    words = rest.split()
    for count in range(1, min(len(words), 8) + 1):
        try:
            key = serialization.load_ssh_public_key(f"{kind} {''.join(words[:count])}".encode())
        except (ValueError, UnsupportedAlgorithm):
            continue
        if isinstance(key, ec.EllipticCurvePublicKey):
            return _public_text(key)
    raise UserError(f"{path} is not an ECDSA public key in OpenSSH form. Use `fl-debias keygen`.")


def public_half(key_file: Path) -> str:
    try:
        key = serialization.load_ssh_private_key(key_file.read_bytes(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise UserError(f"{key_file} is not a site's private key: {error}") from error
    return key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def as_pem(public_key: str) -> bytes:
    """Flower's form of it."""
    key = serialization.load_ssh_public_key(public_key.encode())
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def require_private(key_file: Path) -> None:
    if not key_file.is_file():
        raise UserError(f"The private key {key_file} is missing.")
    if key_file.stat().st_mode & 0o077:
        raise UserError(f"Others can read the private key {key_file}. Run chmod 600 on it.")


def _new_key(path: Path, form: PrivateFormat) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP384R1())
    content = key.private_bytes(Encoding.PEM, form, serialization.NoEncryption())
    storage.write_bytes(path, content, private=True)
    return key


def _public_text(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def _builder(subject: str, key: ec.EllipticCurvePrivateKey, days: int) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return x509.CertificateBuilder(
        issuer_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, _AUTHORITY)]),
        subject_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),  # a site's clock may be behind
        not_valid_after=now + datetime.timedelta(days=days),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
