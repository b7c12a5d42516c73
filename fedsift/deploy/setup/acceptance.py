"""What a site does about its keys: make its own, and accept a roster.

Both are acts of the site's person. No service calls them, so nothing that the server sends over
the network can change a site's key, its roster or the authorities that it trusts.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from cryptography import x509

from fedsift.core.errors import InputError
from fedsift.deploy.folder.arguments import AnyPath, absolute, parse_address
from fedsift.deploy.folder.certificates import describe_authority, read_certificates
from fedsift.deploy.folder.keys import (
    NEXT_SITE_KEY,
    SITE_KEY,
    SITE_ROSTER,
    generate_key,
    read_private_key,
    read_roster_at,
    write_private_key,
)
from fedsift.deploy.folder.manifest import FILE_NAME, Manifest
from fedsift.deploy.folder.roster import ROSTER_FILE, Roster, key_fingerprint, key_line
from fedsift.deploy.setup import toml_edits
from fedsift.deploy.setup.generated import update_generated_files
from fedsift.deploy.setup.site_setup import MIN_SITES
from fedsift.deploy.setup.summary import Summary, command_text
from fedsift.deploy.setup.transaction import Transaction, transaction
from fedsift.store.files import folder_names


def make_key(folder: AnyPath) -> Summary:
    """Make a new key at a site, and write its public half to NAME.pub in the site's folder.

    The site keeps using its present key until it accepts a roster with the new one. Until then,
    another call gives the same new key, as its public half may already be on its way.

    Args:
        folder: The site's folder.
    """
    folder = absolute(folder)
    with transaction(folder) as changes:
        name, home = _site_in(folder)
        next_key = home / "keys" / NEXT_SITE_KEY
        if next_key.exists():
            key = read_private_key(next_key)
            done = f"{name} has a new key already, which is not in use yet."
        else:
            key = generate_key()
            write_private_key(changes.draft(next_key), key)
            done = f"Made a new key for {name}. Its private half stays in keys/."
        public_file = folder / f"{folder_names([name])[name]}.pub"
        changes.write(public_file, key_line(name, key.public_key()))

    digits = key_fingerprint(key.public_key())
    to_do = [
        f"You: send {public_file.name}, from the site's folder, to the server's operator.",
        f"The operator: run {command_text('add', 'DIR', name, '--key', public_file.name)}, check "
        f"the fingerprint with you by telephone, and send every site the new {ROSTER_FILE}.",
        f"You: run {command_text('accept', '.', ROSTER_FILE)} there, which puts the key to use.",
    ]
    return Summary([done, f"Its fingerprint is {digits}."], to_do, digits)


def accept(
    folder: AnyPath,
    roster_file: AnyPath,
    *,
    keep_address: bool = False,
    confirm: Callable[[str], bool] | None = None,
) -> Summary:
    """Take up a roster at a site: the members' keys, the server's authorities and its address.

    Args:
        folder: The site's folder.
        roster_file: The roster.txt from the server's operator, or just the sites' public keys.
        keep_address: Leave the server's address as the site has it, such as that of a tunnel.
        confirm: Is given the list of changes before any is made, and says whether to make them.

    Raises:
        InputError: The roster is damaged or lacks the site's own key, or ``confirm`` has said no.
    """
    folder = absolute(folder)
    roster_file = absolute(roster_file)
    roster = Roster.read(roster_file)
    if keep_address:
        roster = replace(roster, address=None)

    with transaction(folder) as changes:
        name, home = _site_in(folder)
        if len(roster.keys) < MIN_SITES:
            raise InputError(f"{roster_file} has one site's key. A roster has those of all sites.")
        key_file = _require_own_key(home / "keys", name, roster)
        differences = _differences(folder, key_file, roster)
        remarks = [f"The roster's fingerprint is {roster.fingerprint}."]
        if key_file.name == SITE_KEY and key_file.with_name(NEXT_SITE_KEY).exists():
            remarks.append("It does not have your new key yet, so the old one stays in use.")
        summary = Summary(fingerprint=roster.fingerprint)
        if not differences:
            summary.done += [f"{name} has this roster already.", *remarks]
            return summary

        preview = [*differences, *remarks]
        if not confirm:
            summary.done += preview
        elif not confirm("\n".join(preview)):
            raise InputError("The roster was not accepted, and nothing has changed.")
        summary.done.append(f"{name} has accepted the roster, and uses it from its next run on.")
        _install_keys(changes, key_file.parent, name, roster)
        if _install_address(changes, folder, roster, summary):
            summary.to_do.append(
                "You: restart the site, so that it uses the new address. Under Docker, run "
                "`docker compose up --build --detach`."
            )
    return summary


def install_roster(
    changes: Transaction, home: Path, name: str, roster: Roster, summary: Summary
) -> None:
    """Do what `accept` does, without asking, in a site's folder that the server's operator owns."""
    _install_keys(changes, home / "keys", name, roster)
    if (home / FILE_NAME).exists():
        _install_address(changes, home, roster, summary)


def key_in_roster(keys: Path, name: str, roster: Roster) -> Path | None:
    """Return the file in a site's keys/ with the private half of its key in a roster, if any."""
    for path in (keys / NEXT_SITE_KEY, keys / SITE_KEY):
        if path.exists() and read_private_key(path).public_key() == roster.keys.get(name):
            return path
    return None


def _site_in(folder: Path) -> tuple[str, Path]:
    """Return the name of the one site that a folder starts, and the folder that has its keys/."""
    manifest = Manifest.read(folder)
    if manifest.server or len(manifest.sites) > 1:
        raise InputError(
            f"{folder} is not the folder of one site. At the server, those are under sites/."
        )
    site = manifest.sites[0]
    return site.name, folder / site.folder


def _require_own_key(keys: Path, name: str, roster: Roster) -> Path:
    """Return `key_in_roster`, or refuse a roster that has none of the site's keys."""
    if name not in roster.keys:
        raise InputError(
            f"{name} is not in this roster. It has been removed, or the file is of another "
            "consortium. Ask the server's operator."
        )
    key_file = key_in_roster(keys, name, roster)
    if not key_file:
        raise InputError(
            f"The roster's key for {name} ({key_fingerprint(roster.keys[name])}) is not one of "
            f"those in {keys}. The roster is out of date, or somebody else has that key. "
            "`fedsift deploy key` makes a key for the server's operator to admit."
        )
    return key_file


def _differences(folder: Path, key_file: Path, roster: Roster) -> list[str]:
    """Return a line for each thing that accepting a roster would change."""
    keys = key_file.parent
    lines = _member_differences(keys, roster)
    if key_file.name == NEXT_SITE_KEY:
        lines.append("Your own new key takes the place of the old one, which is deleted.")
    if roster.authorities:
        lines += _authority_differences(keys, roster.authorities)
    manifest = Manifest.read(folder)
    if roster.address and parse_address(roster.address) != (manifest.host, manifest.port):
        lines.append(f"New address: {roster.address}, in place of {manifest.host}:{manifest.port}")
    return lines


def _member_differences(keys: Path, roster: Roster) -> list[str]:
    try:
        present = read_roster_at(keys).keys
    except InputError:  # A missing or damaged roster is mended by accepting one.
        present = {}
    lines = []
    for name in sorted(present.keys() | roster.keys.keys()):
        if name not in roster.keys:
            lines.append(f"Removed: {name}, with the key {key_fingerprint(present[name])}")
        elif name not in present:
            lines.append(f"Added: {name}, with the key {key_fingerprint(roster.keys[name])}")
        elif present[name] != roster.keys[name]:
            lines.append(f"New key: {name}, now {key_fingerprint(roster.keys[name])}")
    return lines


def _authority_differences(keys: Path, authorities: list[x509.Certificate]) -> list[str]:
    try:
        present = read_certificates(keys / "ca.pem")
    except InputError:  # as for the roster
        present = []
    added = [entry for entry in authorities if entry not in present]
    dropped = [entry for entry in present if entry not in authorities]
    lines = [f"New certificate of the server: {describe_authority(entry)}" for entry in added]
    lines += [
        f"No longer trusted: the certificate {describe_authority(entry)}" for entry in dropped
    ]
    return lines


def _install_keys(changes: Transaction, keys: Path, name: str, roster: Roster) -> None:
    """Replace a site's roster and authorities, and its key if the roster has its new one."""
    changes.write(keys / SITE_ROSTER, roster.key_lines())
    if roster.authorities:
        changes.write(keys / "ca.pem", roster.authorities_pem())
    next_key = keys / NEXT_SITE_KEY
    if next_key.exists() and key_in_roster(keys, name, roster) == next_key:
        changes.copy(next_key, keys / SITE_KEY)
        changes.delete(next_key)


def _install_address(changes: Transaction, folder: Path, roster: Roster, summary: Summary) -> bool:
    """Put the roster's address into a site's manifest and compose file. Say whether it was new."""
    if not roster.address:
        return False
    manifest = Manifest.read(folder)
    host, port = parse_address(roster.address)
    if (host, port) == (manifest.host, manifest.port):
        return False
    changes.write(folder / FILE_NAME, toml_edits.with_address(folder / FILE_NAME, host, port))
    moved = manifest.model_copy(update={"host": host, "port": port})
    update_generated_files(changes, folder, moved, summary)
    return True
