"""The roster: the public keys of a consortium's sites, as text that people can send and compare.

One reader serves a site's public key file, a site's keys/roster, and the roster.txt that the
server's operator sends to the sites. Only the last has an address and certificates::

    # A comment.
    address fl.example.org:9092
    ecdsa-sha2-nistp256 AAAAE2Vj... north
    ecdsa-sha2-nistp256 AAAAE2Vj... south
    -----BEGIN CERTIFICATE-----
    ...
    -----END CERTIFICATE-----
"""

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_ssh_public_key

from fedsift.core.errors import InputError

ROSTER_FILE = "roster.txt"  # in the server's folder

PublicKey = ec.EllipticCurvePublicKey

_MAX_FILE_BYTES = 2**20
_FINGERPRINT_BYTES = 20  # Two rosters with one fingerprint would take 2⁸⁰ tries to find.
_CERTIFICATE = re.compile("-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)
_HEADER = """\
# The members of a fedsift consortium. This file holds nothing secret.
# To take it up, a site runs: fedsift deploy accept SITE_FOLDER THIS_FILE
"""


@dataclass(frozen=True)
class Roster:
    """What a site must know of its consortium.

    Attributes:
        keys: The sites' public keys, by name.
        authorities: The certificates by which sites know the server. A renewal needs two at once.
        address: The server's ``HOST:PORT``.
    """

    keys: dict[str, PublicKey]
    authorities: list[x509.Certificate] = field(default_factory=list)
    address: str | None = None

    @property
    def fingerprint(self) -> str:
        """One fingerprint for all names and keys, so that people need not compare each key's."""
        return fingerprint(self.key_lines().encode())

    def key_lines(self) -> str:
        """Return the content of a site's keys/roster."""
        return "".join(key_line(name, self.keys[name]) for name in sorted(self.keys))

    def authorities_pem(self) -> bytes:
        """Return the content of a site's keys/ca.pem."""
        return b"".join(authority.public_bytes(Encoding.PEM) for authority in self.authorities)

    def text(self) -> str:
        """Return the content of roster.txt."""
        address = f"address {self.address}\n" if self.address else ""
        return _HEADER + address + self.key_lines() + self.authorities_pem().decode()

    @classmethod
    def read(cls, path: Path, *, strict: bool = True) -> Self:
        """Read a roster or a single public key, in UTF-8 or UTF-16 and with any line ends.

        Args:
            path: The file.
            strict: Whether to apply `check_keys`. A roster in use is read without, as its
                owner may have appended a site's new key to it. The last key of a name then counts.

        Raises:
            InputError: The file is unreadable, damaged or without a key.
        """
        text = _read_text(path)
        if re.search("BEGIN [A-Z ]*PRIVATE KEY", text):
            raise InputError(
                f"{path} is a private key, which must never leave its site. The file to send is "
                "the .pub file that `fedsift deploy key` writes."
            )
        authorities = [_parse_certificate(pem, path) for pem in _CERTIFICATE.findall(text)]
        # The certificates' lines are left blank, so that the others keep their numbers.
        text = _CERTIFICATE.sub(lambda match: "\n" * match[0].count("\n"), text)

        address = None
        entries = []
        for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
            if line.startswith("address "):
                address = line.removeprefix("address ").strip()
            elif line and not line.startswith("#"):
                entries.append(_parse_key_line(line, f"{path}, line {number},"))
        if not entries:
            raise InputError(f"{path} is not an OpenSSH public key and a site's name.")
        if strict:
            check_keys(entries, path)
        return cls(dict(entries), authorities, address)


def check_keys(entries: list[tuple[str, PublicKey]], source: Path) -> None:
    """Refuse a name with two keys, and a key with two names. ``source`` is for the message."""
    keys_by_name: dict[str, bytes] = {}
    names_by_key: dict[bytes, str] = {}
    for name, key in entries:
        encoded = _encode(key)
        if keys_by_name.setdefault(name, encoded) != encoded:
            raise InputError(f"{source} has two different keys for {name}. Keep only one.")
        first_name = names_by_key.setdefault(encoded, name)
        if first_name != name:
            raise InputError(f"{source}: {first_name} and {name} have the same key.")


def is_site_name(name: str) -> bool:
    """Say whether a name fits on a line of a roster, and can be printed as it is."""
    return bool(name) and name.isprintable() and name == name.strip()


def key_line(name: str, key: PublicKey) -> str:
    """Return a site's line of a roster, which is also the content of its public key file."""
    return f"{_encode(key).decode()} {name}\n"


def key_fingerprint(key: PublicKey) -> str:
    """Return the `fingerprint` of one public key."""
    return fingerprint(_encode(key))


def fingerprint(content: bytes) -> str:
    """Return the start of a SHA-256 hash, in groups of four digits that are easy to read aloud."""
    return hashlib.sha256(content).digest()[:_FINGERPRINT_BYTES].hex(" ", 2)


def _encode(key: PublicKey) -> bytes:
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise InputError(f"{path} is too large to be a public key or a roster.")
        text = content.decode(json.detect_encoding(content))  # which goes by the byte order mark
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not a public key or a roster in UTF-8.") from None
    return re.sub(r"\r+\n?", "\n", text)


def _parse_key_line(line: str, where: str) -> tuple[str, PublicKey]:
    """Return the name and the key from a line of the form ``TYPE KEY NAME``."""
    try:
        key_type, encoded, name = line.split(maxsplit=2)
        key = load_ssh_public_key(f"{key_type} {encoded}".encode())
    except (ValueError, UnsupportedAlgorithm):
        raise InputError(
            f"{where} is not an OpenSSH public key and a site's name. If mail has broken the "
            "line, send the file again as an attachment."
        ) from None
    if not isinstance(key, PublicKey):
        raise InputError(f"{where} is not an ECDSA key. `fedsift deploy key` makes one.")
    if not is_site_name(name):
        raise InputError(f"{where} has {name!r}, which cannot be the name of a site.")
    return name, key


def _parse_certificate(pem: str, path: Path) -> x509.Certificate:
    lines = filter(None, map(str.strip, pem.split("\n")))
    try:
        return x509.load_pem_x509_certificate("\n".join(lines).encode())
    except ValueError:
        raise InputError(f"{path} has a damaged certificate. Ask for the file again.") from None
