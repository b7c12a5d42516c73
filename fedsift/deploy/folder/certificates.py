"""The TLS certificate by which sites know the server. `deploy.folder.keys` lists the files."""

import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedsift.core.errors import InputError
from fedsift.deploy.folder.keys import PrivateKey, generate_key, write_private_key
from fedsift.deploy.folder.manifest import LOOPBACK
from fedsift.deploy.folder.roster import fingerprint

VALID_DAYS = 5 * 365
SERVER_FILES = ("server.key", "server.pem", "ca.pem")  # all that `write_server_keys` writes

_AUTHORITY_NAME = "fedsift authority"
_AUTHORITY_USAGE = x509.KeyUsage(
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


def write_server_keys(keys: Path, *hosts: str) -> bytes:
    """Write the server's key and certificate, signed by a new authority.

    The authority's own key is not kept, so it can never sign another server.

    Args:
        keys: The server's keys/ folder.
        hosts: The names or addresses at which sites reach the server.

    Returns:
        The authority's certificate, in PEM, for `write_site_keys`.
    """
    authority_key = generate_key()
    authority = _certificate(_AUTHORITY_NAME, authority_key, authority_key, _AUTHORITY_USAGE)

    server_key = generate_key()
    all_hosts = dict.fromkeys(["superlink", "gate", *LOOPBACK, *hosts])  # without repeats
    host_names = x509.SubjectAlternativeName(map(_host_name, all_hosts))
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    certificate = _certificate("fedsift", server_key, authority_key, host_names, usage)

    write_private_key(keys / "server.key", server_key, PrivateFormat.PKCS8)
    (keys / "server.pem").write_bytes(certificate)
    (keys / "ca.pem").write_bytes(authority)
    return authority


def read_certificates(path: Path) -> list[x509.Certificate]:
    """Return the certificates of a PEM file. Raise `InputError` if it has none."""
    try:
        return x509.load_pem_x509_certificates(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise InputError(f"{path} is not a certificate in PEM.") from None


def days_until_expiry(keys: Path) -> int:
    """Return the whole days for which the server's certificate is valid, or less than 0 after that.

    Args:
        keys: The server's keys/ folder, or a site's. A site knows only the authorities, each of
            which ends with the certificate that it has signed. The one that lasts longest counts.
    """
    path = keys / "server.pem"
    if path.exists():
        end = read_certificates(path)[0].not_valid_after_utc
    else:
        end = max(entry.not_valid_after_utc for entry in read_certificates(keys / "ca.pem"))
    return (end - datetime.now(UTC)).days


def describe_authority(authority: x509.Certificate) -> str:
    """Return an authority's fingerprint and last day, as the server and the sites print them."""
    digits = fingerprint(authority.public_bytes(Encoding.DER))
    return f"{digits}, valid until {authority.not_valid_after_utc:%Y-%m-%d}"


def _certificate(
    name: str, key: PrivateKey, signer: PrivateKey, *extensions: x509.ExtensionType
) -> bytes:
    """Return a certificate for ``key``, in PEM. One that signs itself is the authority's."""
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=_common_name(_AUTHORITY_NAME),
        subject_name=_common_name(name),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=VALID_DAYS),
    )
    is_authority = key is signer
    for extension in (
        x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None),
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        *extensions,
    ):
        critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        builder = builder.add_extension(extension, critical)
    return builder.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM)


def _common_name(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
