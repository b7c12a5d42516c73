"""The certificate by which sites know the server, and the keys by which it knows them."""

import ipaddress
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedsift.core.errors import InputError
from fedsift.deploy.manifest import LOOPBACK

VALID_DAYS = 5 * 365
_AUTHORITY = "fedsift authority"

Key = ec.EllipticCurvePrivateKey


def write_server_keys(keys: Path, host: str) -> bytes:
    """Return the certificate of an authority that signs this one server. Its key is not kept."""
    authority, server = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    # It may sign certificates and revocation lists, and do nothing else.
    signing = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    root = _certificate(_AUTHORITY, authority, authority, signing)
    hosts = dict.fromkeys(["superlink", "gate", *LOOPBACK, host])
    names = x509.SubjectAlternativeName(map(_general_name, hosts))
    serving = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    _write_secret(keys / "server.key", server, forms.PrivateFormat.PKCS8)
    (keys / "server.pem").write_bytes(_certificate("fedsift", server, authority, names, serving))
    (keys / "ca.pem").write_bytes(root)
    return root


def write_site_keys(keys: Path, authority: bytes, site: str, registered: Path) -> None:
    """Write a site's keys, and the public one under its name for the server."""
    key = ec.generate_private_key(ec.SECP256R1())
    _write_secret(keys / "node.key", key, forms.PrivateFormat.OpenSSH)
    (keys / "ca.pem").write_bytes(authority)
    public = key.public_key().public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH)
    registered.parent.mkdir(exist_ok=True)
    registered.write_bytes(public + f" {site}\n".encode())


def registered_sites(keys: Path) -> dict[bytes, str]:
    """Return the sites' names by their public keys, in the form that Flower compares."""
    sites = {}
    for path in sorted(keys.glob("sites/*.pub")):
        try:
            line = path.read_text("utf-8-sig").strip()
            key, name = forms.load_ssh_public_key(line.encode()), line.split(" ", 2)[2]
        except (IndexError, ValueError):
            raise InputError(f"{path} is not an OpenSSH public key and a site's name.") from None
        sites[key.public_bytes(forms.Encoding.PEM, forms.PublicFormat.SubjectPublicKeyInfo)] = name
    return sites


def site_key(keys: Path) -> Key:
    try:
        (keys / "ca.pem").read_bytes()
        key = forms.load_ssh_private_key((keys / "node.key").read_bytes(), None)
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{keys} needs a readable ca.pem and node.key ({error}).") from None
    if not isinstance(key, Key):
        raise InputError(f"{keys / 'node.key'} must be an ECDSA key.")
    return key


def _certificate(name: str, key: Key, signer: Key, *extensions: x509.ExtensionType) -> bytes:
    def named(text: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])

    now, is_root = datetime.now(UTC), key is signer
    builder = x509.CertificateBuilder(
        issuer_name=named(_AUTHORITY),
        subject_name=named(name),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=VALID_DAYS),
    )
    for extension in (
        x509.BasicConstraints(is_root, 0 if is_root else None),
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        *extensions,
    ):
        critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        builder = builder.add_extension(extension, critical)
    return builder.sign(signer, hashes.SHA256()).public_bytes(forms.Encoding.PEM)


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _write_secret(path: Path, key: Key, form: forms.PrivateFormat) -> None:
    path.parent.mkdir(parents=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:  # noqa: PTH123
        file.write(key.private_bytes(forms.Encoding.PEM, form, forms.NoEncryption()))
