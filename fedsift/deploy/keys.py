"""The certificate by which sites know the server, and the keys by which it knows them."""

import ipaddress
import os
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedsift.core.errors import InputError, Refusal
from fedsift.deploy.manifest import LOOPBACK

VALID_DAYS = 5 * 365
ROSTER = "roster"  # in a site's keys/: every site's public key and name, a line each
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


def write_rosters(server: Path, sites: Iterable[Path]) -> None:
    """Give each site's keys the public ones of all."""
    roster = b"".join(path.read_bytes() for path in sorted(server.glob("sites/*.pub")))
    for keys in sites:
        (keys / ROSTER).write_bytes(roster)


def registered_sites(keys: Path) -> dict[bytes, str]:
    """Return the sites' names by their public keys, in the form that Flower compares."""
    form = forms.Encoding.PEM, forms.PublicFormat.SubjectPublicKeyInfo
    listed = (_public_keys(path) for path in sorted(keys.glob("sites/*.pub")))
    return {key.public_bytes(*form): name for own in listed for name, key in own.items()}


def masking_keys(folder: Path) -> tuple[Key, dict[str, ec.EllipticCurvePublicKey] | None]:
    """Return a site's key and its roster. A site without keys/ makes a key, and has no roster."""
    if not (folder / "keys").exists():
        if not (own := folder / "mask.key").exists():
            _write_secret(own, ec.generate_private_key(ec.SECP256R1()), forms.PrivateFormat.OpenSSH)
        return _private_key(own), None
    if not (folder / "keys" / ROSTER).exists():
        raise Refusal(f"masked sums need its keys/{ROSTER}: the server's keys/sites/*.pub, joined.")
    key = site_key(folder / "keys")
    if not isinstance(key.curve, ec.SECP256R1):
        raise Refusal("masked sums need a keys/node.key of 256 bits.")
    return key, _public_keys(folder / "keys" / ROSTER)


def _public_keys(path: Path) -> dict[str, Any]:
    try:
        lines = [line.strip() for line in path.read_text("utf-8-sig").split("\n") if line.strip()]
        pairs = [(line.split(" ", 2)[2], line.encode()) for line in lines or [""]]
        return {name: forms.load_ssh_public_key(line) for name, line in pairs}
    except (IndexError, ValueError):
        raise InputError(f"{path} is not an OpenSSH public key and a site's name.") from None


def site_key(keys: Path) -> Key:
    if not os.access(keys / "ca.pem", os.R_OK):
        raise InputError(f"{keys} needs a readable ca.pem and node.key.")
    return _private_key(keys / "node.key")


def _private_key(path: Path) -> Key:
    try:
        key = forms.load_ssh_private_key(path.read_bytes(), None)
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{path.parent} needs a readable {path.name} ({error}).") from None
    if not isinstance(key, Key):
        raise InputError(f"{path} must be an ECDSA key.")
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
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:  # noqa: PTH123
        file.write(key.private_bytes(forms.Encoding.PEM, form, forms.NoEncryption()))
