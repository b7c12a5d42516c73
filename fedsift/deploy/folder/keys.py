"""The keys by which the server knows the sites, and the sites know each other.

The server's keys/ folder holds::

    ca.pem          the certificate of an authority that has signed only this server
    server.pem      the server's certificate (see `deploy.folder.certificates`)
    server.key      its private key
    next/           the three files that will replace those, during a renewal
    sites/*.pub     each site's public key and name

A site's keys/ folder holds::

    ca.pem          the same authority, and during a renewal also the next one
    node.key        the site's private key, for the SuperLink and for masks
    next.key        a key that the site has made, until it accepts a roster with that key
    roster          every site's public key and name, a line each (see `deploy.folder.roster`)
"""

import os
from collections.abc import Iterable
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from fedsift.core.errors import InputError, Refusal
from fedsift.deploy.folder.roster import PublicKey, Roster, key_line

SERVER_KEY = "server.key"
SITE_ROSTER = "roster"
SITE_KEY = "node.key"
NEXT_SITE_KEY = "next.key"

PrivateKey = ec.EllipticCurvePrivateKey


def write_site_keys(keys: Path, authority: bytes, site: str, registered: Path) -> None:
    """Write a new key for a site, and register its public half with the server.

    Args:
        keys: The site's keys/ folder.
        authority: The certificate that `deploy.folder.certificates.write_server_keys` returned.
        site: The site's name.
        registered: The file in the server's keys/sites/ that gets the public key and the name.
    """
    key = generate_key()
    write_private_key(keys / SITE_KEY, key)
    (keys / "ca.pem").write_bytes(authority)
    registered.parent.mkdir(exist_ok=True)
    registered.write_bytes(key_line(site, key.public_key()).encode())


def write_rosters(server: Path, sites: Iterable[Path]) -> None:
    """Copy the public keys from the server's keys/ folder into each site's, as its roster."""
    roster = read_roster_at(server).key_lines().encode()
    for site_keys in sites:
        (site_keys / SITE_ROSTER).write_bytes(roster)


def read_key_files(server: Path) -> dict[Path, dict[str, PublicKey]]:
    """Return the keys that the server's keys/ folder admits, by their file and then by name."""
    paths = sorted(server.glob("sites/*.pub"))
    return {path: Roster.read(path, strict=False).keys for path in paths}


def read_roster_at(keys: Path) -> Roster:
    """Return the members as the server's keys/ folder has them, or as a site's does."""
    if not (keys / "sites").is_dir():
        return Roster.read(keys / SITE_ROSTER, strict=False)
    members: dict[str, PublicKey] = {}
    for file_keys in read_key_files(keys).values():
        members |= file_keys
    return Roster(members)


def registered_sites(keys: Path) -> dict[bytes, str]:
    """Return the sites' names by their public keys, in the encoding that Flower compares."""
    names = {}
    for file_keys in read_key_files(keys).values():
        for name, key in file_keys.items():
            names[_as_pem(key)] = name
    return names


def read_server_key(keys: Path) -> PrivateKey:
    """Return the private key from the server's keys/ folder."""
    try:
        key = serialization.load_pem_private_key((keys / SERVER_KEY).read_bytes(), None)
    except (OSError, ValueError) as error:
        raise InputError(f"{keys} needs a readable {SERVER_KEY} ({error}).") from None
    assert isinstance(key, PrivateKey)
    return key


def server_public_key(keys: Path) -> bytes:
    """Return the public half of the server's key, encoded as in `registered_sites`."""
    return _as_pem(read_server_key(keys).public_key())


def _as_pem(key: PublicKey) -> bytes:
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def masking_keys(folder: Path) -> tuple[PrivateKey, dict[str, PublicKey] | None]:
    """Return the private key and the roster with which the site in a folder masks its sums.

    A site without keys/, as in the demo, makes itself a mask.key. Its roster is None.

    Raises:
        Refusal: If keys/ has no roster, or its key is on another curve than P-256.
    """
    keys = folder / "keys"
    if not keys.exists():
        mask_key = folder / "mask.key"
        if not mask_key.exists():
            write_private_key(mask_key, generate_key())
        return read_private_key(mask_key), None

    if not (keys / SITE_ROSTER).exists():
        raise Refusal(
            f"masked sums need its keys/{SITE_ROSTER}. Send it the server's roster.txt, for "
            "`fedsift deploy accept`."
        )
    key = read_site_key(keys)
    if not isinstance(key.curve, ec.SECP256R1):
        raise Refusal("masked sums need a keys/node.key of 256 bits.")
    return key, Roster.read(keys / SITE_ROSTER, strict=False).keys


def read_site_key(keys: Path) -> PrivateKey:
    """Return the private key from a site's keys/ folder, which must also hold the authority."""
    if not os.access(keys / "ca.pem", os.R_OK):
        raise InputError(f"{keys} needs a readable ca.pem and node.key.")
    return read_private_key(keys / SITE_KEY)


def generate_key() -> PrivateKey:
    """Return a new private key on the curve P-256."""
    return ec.generate_private_key(ec.SECP256R1())


def read_private_key(path: Path) -> PrivateKey:
    """Return the ECDSA key in an OpenSSH file. Raise `InputError` if there is none."""
    try:
        key = serialization.load_ssh_private_key(path.read_bytes(), None)
    except (OSError, TypeError, ValueError, UnsupportedAlgorithm) as error:
        raise InputError(f"{path.parent} needs a readable {path.name} ({error}).") from None
    if not isinstance(key, PrivateKey):
        raise InputError(f"{path} must be an ECDSA key.")
    return key


def write_private_key(
    path: Path, key: PrivateKey, key_format: PrivateFormat = PrivateFormat.OpenSSH
) -> None:
    """Create a file that only its owner can read. An existing key is never overwritten."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    with os.fdopen(descriptor, "wb") as file:
        file.write(key.private_bytes(Encoding.PEM, key_format, serialization.NoEncryption()))
