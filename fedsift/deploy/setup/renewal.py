"""``fedsift deploy renew``: replace the server's certificate, and perhaps its address.

No authority's key is kept, so a new certificate has a new authority, which each site must accept.
A renewal therefore has two steps, between which nobody is locked out:

1. The new certificate waits in keys/next/, and the roster has both authorities.
2. Once the sites have accepted that roster, the server switches to the new certificate.

The new certificate also names the old address. The roster gives a new address only after the
switch, as the old certificate is not valid for it.
"""

from dataclasses import replace
from pathlib import Path

from fedsift.core.errors import InputError
from fedsift.deploy.folder.arguments import AnyPath, absolute, parse_address
from fedsift.deploy.folder.certificates import (
    SERVER_FILES,
    days_until_expiry,
    describe_authority,
    read_certificates,
    write_server_keys,
)
from fedsift.deploy.folder.manifest import FILE_NAME
from fedsift.deploy.setup import toml_edits
from fedsift.deploy.setup.consortium import Consortium
from fedsift.deploy.setup.summary import Summary, command_text
from fedsift.deploy.setup.transaction import Transaction, transaction

_ADDRESS_FILE = "address"  # in keys/next/: the HOST:PORT that the server will have


def renew(folder: AnyPath, *, address: str | None = None, switch: bool = False) -> Summary:
    """Make the server a new certificate, or switch to the one that an earlier call has made.

    If no site is remote, or the present certificate has expired, one call does both.

    Args:
        folder: The deployment's folder at the server.
        address: A new ``HOST[:PORT]`` at which sites will reach the server. Without a port, the
            server keeps its present one.
        switch: Put the new certificate to use. Sites that have not accepted it are locked out.

    Raises:
        InputError: The address is invalid, or there is no certificate to switch to.
    """
    folder = absolute(folder)
    summary = Summary()
    with transaction(folder) as changes:
        consortium = Consortium(folder)
        if switch:
            if address or not consortium.next_keys.exists():
                raise InputError(
                    "First run `fedsift deploy renew` without --switch, and with any --address. "
                    "--switch then puts the certificate that it has made to use."
                )
            _switch(changes, consortium, consortium.next_keys, summary)
            return summary

        next_keys = _make_certificate(changes, consortium, address, summary)
        has_remote_sites = consortium.roster.keys.keys() - consortium.local_sites.keys()
        if has_remote_sites and days_until_expiry(consortium.keys) >= 0:
            _announce(changes, consortium, next_keys, summary)
        else:  # Waiting would help nobody.
            _switch(changes, consortium, next_keys, summary)
    return summary


def _make_certificate(
    changes: Transaction, consortium: Consortium, address: str | None, summary: Summary
) -> Path:
    """Write the next certificate, and return the folder from which it can be read now.

    One that is waiting for the same address is kept, as sites may have accepted it already.
    """
    manifest = consortium.manifest
    wanted = parse_address(address, manifest.port) if address else None
    next_keys = consortium.next_keys
    if not next_keys.exists() or (wanted and wanted != _next_address(next_keys)):
        host, port = wanted or (manifest.host, manifest.port)
        next_keys = changes.draft(next_keys)
        write_server_keys(next_keys, host, manifest.host)
        (next_keys / _ADDRESS_FILE).write_text(f"{host}:{port}\n", "utf-8")

    host, port = _next_address(next_keys)
    authority = describe_authority(read_certificates(next_keys / "ca.pem")[0])
    summary.done.append(f"The new certificate for {host}:{port} is {authority}.")
    return next_keys


def _announce(
    changes: Transaction, consortium: Consortium, next_keys: Path, summary: Summary
) -> None:
    """Take step 1."""
    authorities = read_certificates(consortium.keys / "ca.pem")
    authorities += read_certificates(next_keys / "ca.pem")
    roster = replace(consortium.roster, authorities=authorities)
    days = days_until_expiry(consortium.keys)
    summary.done.append(f"The server still uses the old one, which is valid for {days} more days.")
    consortium.publish(changes, roster, summary)
    consortium.ask_sites_to_accept(roster, summary)
    switch = command_text("renew", consortium.folder, "--switch")
    summary.to_do.append(
        f"You: once each has told you that it has accepted the new certificate, run {switch}, "
        "between two runs."
    )


def _switch(
    changes: Transaction, consortium: Consortium, next_keys: Path, summary: Summary
) -> None:
    """Take step 2."""
    host, port = _next_address(next_keys)
    authorities = read_certificates(next_keys / "ca.pem")
    roster = replace(consortium.roster, authorities=authorities, address=f"{host}:{port}")
    for name in SERVER_FILES:
        changes.copy(next_keys / name, consortium.keys / name)
    changes.delete(consortium.next_keys)
    summary.done.append("The server has switched to the new certificate.")
    summary.to_do.append(
        "You: if this machine's services are up, stop them now (under Docker, with `docker compose "
        "down`). They read the certificate when they start."
    )

    if roster.address != consortium.roster.address:
        manifest_file = consortium.folder / FILE_NAME
        changes.write(manifest_file, toml_edits.with_address(manifest_file, host, port))
        moved = consortium.manifest.model_copy(update={"host": host, "port": port})
        consortium.update_own_files(changes, moved, summary)
        summary.done.append(
            f"A site dials {consortium.roster.address} until it has accepted the new roster."
        )
    consortium.publish(changes, roster, summary)
    if consortium.ask_sites_to_accept(roster, summary):
        summary.done.append(
            "A site that has accepted the new certificate can connect. With this roster, it also "
            "stops trusting the old one."
        )


def _next_address(next_keys: Path) -> tuple[str, int]:
    return parse_address((next_keys / _ADDRESS_FILE).read_text("utf-8").strip())
