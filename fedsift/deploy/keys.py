"""The certificate by which sites know the server, and the keys by which it knows them.

The server's keys/ folder holds::

    ca.pem          the certificate of an authority that has signed only this server
    server.pem      the server's certificate
    server.key      its private key
    sites/*.pub     each site's public key and name

A site's keys/ folder holds::

    ca.pem          the same authority
    node.key        the site's private key, for the SuperLink and for masks
    roster          every site's public key and name, a line each
"""

import ipaddress
import os
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedsift.core.errors import InputError, Refusal
from fedsift.deploy.manifest import LOOPBACK

VALID_DAYS = 5 * 365
ROSTER = "roster"

PrivateKey = ec.EllipticCurvePrivateKey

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


def write_server_keys(keys: Path, host: str) -> bytes:
    """Write the server's key and certificate, signed by a new authority.

    The authority's own key is not kept, so it can never sign another server.

    Args:
        keys: The server's keys/ folder.
        host: The name or address at which sites reach the server.

    Returns:
        The authority's certificate, in PEM, for `write_site_keys`.
    """
    authority_key = _generate_key()
    authority = _certificate(_AUTHORITY_NAME, authority_key, authority_key, _AUTHORITY_USAGE)

    server_key = _generate_key()
    hosts = dict.fromkeys(["superlink", "gate", *LOOPBACK, host])  # without repeats
    host_names = x509.SubjectAlternativeName(map(_host_name, hosts))
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    certificate = _certificate("fedsift", server_key, authority_key, host_names, usage)

    _write_private_key(keys / "server.key", server_key, PrivateFormat.PKCS8)
    (keys / "server.pem").write_bytes(certificate)
    (keys / "ca.pem").write_bytes(authority)
    return authority


def write_site_keys(keys: Path, authority: bytes, site: str, registered: Path) -> None:
    """Write a new key for a site, and register its public half with the server.

    Args:
        keys: The site's keys/ folder.
        authority: The certificate that `write_server_keys` returned.
        site: The site's name.
        registered: The file in the server's keys/sites/ that gets the public key and the name.
    """
    key = _generate_key()
    _write_private_key(keys / "node.key", key, PrivateFormat.OpenSSH)
    (keys / "ca.pem").write_bytes(authority)
    public_key = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    registered.parent.mkdir(exist_ok=True)
    registered.write_bytes(public_key + f" {site}\n".encode())


def write_rosters(server: Path, sites: Iterable[Path]) -> None:
    """Copy the public keys from the server's keys/ folder into each site's, as its roster."""
    roster = b"".join(path.read_bytes() for path in sorted(server.glob("sites/*.pub")))
    for site_keys in sites:
        (site_keys / ROSTER).write_bytes(roster)


def registered_sites(keys: Path) -> dict[bytes, str]:
    """Return the sites' names by their public keys, in the encoding that Flower compares."""
    names = {}
    for path in sorted(keys.glob("sites/*.pub")):
        for name, key in _read_public_keys(path).items():
            names[key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)] = name
    return names


def masking_keys(folder: Path) -> tuple[PrivateKey, dict[str, ec.EllipticCurvePublicKey] | None]:
    """Return the private key and the roster with which the site in a folder masks its sums.

    A site without keys/, as in the demo, makes itself a mask.key. Its roster is None.

    Raises:
        Refusal: If keys/ has no roster, or its key is on another curve than P-256.
    """
    keys = folder / "keys"
    if not keys.exists():
        mask_key = folder / "mask.key"
        if not mask_key.exists():
            _write_private_key(mask_key, _generate_key(), PrivateFormat.OpenSSH)
        return _read_private_key(mask_key), None

    if not (keys / ROSTER).exists():
        raise Refusal(f"masked sums need its keys/{ROSTER}: the server's keys/sites/*.pub, joined.")
    key = read_site_key(keys)
    if not isinstance(key.curve, ec.SECP256R1):
        raise Refusal("masked sums need a keys/node.key of 256 bits.")
    return key, _read_public_keys(keys / ROSTER)


def read_site_key(keys: Path) -> PrivateKey:
    """Return the private key from a site's keys/ folder, which must also hold the authority."""
    if not os.access(keys / "ca.pem", os.R_OK):
        raise InputError(f"{keys} needs a readable ca.pem and node.key.")
    return _read_private_key(keys / "node.key")


def _generate_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _read_public_keys(path: Path) -> dict[str, Any]:
    """Return the keys by name, from one or more lines of the form ``TYPE KEY NAME``."""
    problem = f"{path} is not an OpenSSH public key and a site's name."
    keys = {}
    try:
        for line in map(str.strip, path.read_text("utf-8-sig").split("\n")):
            if line:
                _, _, name = line.split(" ", 2)
                keys[name] = serialization.load_ssh_public_key(line.encode())
    except ValueError:
        raise InputError(problem) from None
    if not keys:
        raise InputError(problem)
    return keys


def _read_private_key(path: Path) -> PrivateKey:
    try:
        key = serialization.load_ssh_private_key(path.read_bytes(), None)
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{path.parent} needs a readable {path.name} ({error}).") from None
    if not isinstance(key, PrivateKey):
        raise InputError(f"{path} must be an ECDSA key.")
    return key


def _write_private_key(path: Path, key: PrivateKey, key_format: PrivateFormat) -> None:
    """Create a file that only its owner can read. An existing key is never overwritten."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    with os.fdopen(descriptor, "wb") as file:
        file.write(key.private_bytes(Encoding.PEM, key_format, serialization.NoEncryption()))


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
