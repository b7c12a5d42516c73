"""``fedsift deploy add``: admit a new site, or a member's new key."""

import os
from dataclasses import replace
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import ec

from fedsift.config.parse import parse
from fedsift.core.errors import InputError, some
from fedsift.deploy.folder.arguments import AnyPath, absolute
from fedsift.deploy.folder.keys import (
    SITE_KEY,
    SITE_ROSTER,
    PrivateKey,
    generate_key,
    write_private_key,
)
from fedsift.deploy.folder.manifest import FILE_NAME, LOOPBACK, SiteEntry
from fedsift.deploy.folder.roster import PublicKey, Roster, check_keys, key_fingerprint
from fedsift.deploy.setup import toml_edits
from fedsift.deploy.setup.acceptance import install_roster, key_in_roster
from fedsift.deploy.setup.consortium import Consortium
from fedsift.deploy.setup.membership import (
    RESTART_STEP,
    register_key,
    set_run_sites,
    unused_path,
)
from fedsift.deploy.setup.site_setup import (
    MAX_SITES,
    TERMS_FILE,
    SiteTerms,
    check_site_name,
    site_entry,
    terms_for,
    write_site_folder,
)
from fedsift.deploy.setup.summary import Summary, command_text
from fedsift.deploy.setup.transaction import Transaction, transaction


def add(
    folder: AnyPath, name: str, *, data: AnyPath | None = None, key: AnyPath | None = None
) -> Summary:
    """Admit a new site, or a new key of a site that is a member already.

    Args:
        folder: The deployment's folder at the server.
        name: The site's name.
        data: For a new site on this machine, its table or its folder of files. Without it, the
            site is remote, and gets a folder to take away.
        key: The public key file that the site has made with `make_key`. Without it, a new site's
            key is made here, and put into its folder.

    Raises:
        InputError: The name, the data or the key is unfit. Nothing has changed.
    """
    folder = absolute(folder)
    check_site_name(name)
    if data and key:
        raise InputError("--data is for a new site on this machine, whose key is made here.")
    summary = Summary()
    with transaction(folder) as changes:
        consortium = Consortium(folder)
        public_key = _read_public_key(absolute(key), name, consortium) if key else None
        is_member = name in consortium.roster.keys or name in consortium.local_sites
        if not is_member:
            data_path = absolute(data) if data else None
            _admit_site(changes, consortium, name, data_path, public_key, summary)
        elif public_key:
            _replace_key(changes, consortium, name, public_key, summary)
        else:
            raise InputError(
                f"{name} is a member already. To admit a new key that it has made with "
                "`fedsift deploy key`, give --key FILE."
            )
    return summary


def _admit_site(
    changes: Transaction,
    consortium: Consortium,
    name: str,
    data: Path | None,
    public_key: PublicKey | None,
    summary: Summary,
) -> None:
    """Make a new site a member. Without a ``public_key``, make it a key."""
    if len(consortium.roster.keys) >= MAX_SITES:
        raise InputError(f"A deployment has at most {MAX_SITES} sites.")
    if data:
        _check_data(data, consortium)
    private_key = None
    if public_key is None:
        private_key = generate_key()
        public_key = private_key.public_key()
    roster = replace(consortium.roster, keys=consortium.roster.keys | {name: public_key})
    summary.done.append(f"Added {name}, with the key {key_fingerprint(public_key)}.")

    site = site_entry(name, data, _terms_of_the_others(consortium, summary))
    home = _prepare_site_folder(changes, consortium, site, roster, private_key, summary)
    consortium.publish(changes, roster, summary)

    manifest = consortium.manifest
    if data:
        site.folder = home.relative_to(consortium.folder).as_posix()
        manifest_file = consortium.folder / FILE_NAME
        changes.write(manifest_file, toml_edits.with_site(manifest_file, site))
        manifest = manifest.model_copy(update={"sites": [*manifest.sites, site]})
        consortium.ask_sites_to_accept(roster, summary, but=name)
    else:
        has_own_key = private_key is None
        _explain_delivery(consortium, name, home, roster, has_own_key, summary)
    if consortium.update_own_files(changes, manifest, summary):
        summary.to_do.append(RESTART_STEP)

    run_sites = list(dict.fromkeys([*consortium.run_sites, name]))
    set_run_sites(changes, consortium, run_sites, summary)
    register_key(changes, consortium, name, public_key)


def _prepare_site_folder(
    changes: Transaction,
    consortium: Consortium,
    site: SiteEntry,
    roster: Roster,
    private_key: PrivateKey | None,
    summary: Summary,
) -> Path:
    """Write a new site's folder and return its path. ``private_key`` is None if it has its own.

    A site that was removed gets its earlier folder back, which has its audits and the privacy
    budget that it has spent.
    """
    home = consortium.site_folders.get(site.name)
    if home:
        summary.done.append(f"Its earlier folder, {home}, keeps its runs and its own manifest.")
        if private_key:
            write_private_key(changes.draft(home / "keys" / SITE_KEY), private_key)
            install_roster(changes, home, site.name, roster, summary)
        return home

    home = unused_path(consortium.folder / "sites", site.name, "")
    draft = changes.draft(home)
    keys = draft / "keys"
    keys.mkdir(parents=True)
    (keys / SITE_ROSTER).write_bytes(roster.key_lines().encode())
    (keys / "ca.pem").write_bytes(roster.authorities_pem())
    if private_key:
        write_private_key(keys / SITE_KEY, private_key)
    write_site_folder(draft, site, consortium.manifest)
    return home


def _terms_of_the_others(consortium: Consortium, summary: Summary) -> SiteTerms:
    """Return what the other sites require and allow, as far as this machine knows it."""
    other = next(consortium.known_sites(), None)
    if other:
        terms = SiteTerms(require=other.require, allow=other.allow)
        source = f"as {other.name} does"
    elif (consortium.server / TERMS_FILE).exists():
        terms = SiteTerms.read(consortium.server / TERMS_FILE)
        source = "as the first sites did"
    else:  # An earlier release wrote the deployment, and every site has taken its folder away.
        terms = terms_for(parse(consortium.settings))
        source = "which follows from run.toml"
        summary.to_do.append(
            "You: compare `require` in the new site's deployment.toml with another site's, as "
            "none is on this machine. In particular, run.toml has no privacy.total-epsilon."
        )
    required = ", ".join(f"{key}={value}" for key, value in terms.require.items())
    summary.done.append(f"It requires {required or 'nothing'}, {source}.")
    if terms.allow:
        summary.done.append(f"It allows {some(terms.allow)}, and must install that code.")
    return terms


def _explain_delivery(
    consortium: Consortium,
    name: str,
    home: Path,
    roster: Roster,
    has_own_key: bool,
    summary: Summary,
) -> None:
    """Add the steps by which a new remote site gets its folder, and the others its key."""
    if consortium.manifest.host in LOOPBACK:
        renew = command_text("renew", consortium.folder, "--address", "HOST")
        summary.done.append(f"Only this machine can reach the server. {renew} changes that.")
    if has_own_key:
        summary.to_do += [
            f"You: check the key's fingerprint with {name} by telephone, and send it {home}.",
            f"{name}: put your private key into that folder as keys/{SITE_KEY}, and your files "
            "into data/, and start it. If you have a folder from before, keep that one instead, "
            "and accept the roster there.",
        ]
    else:
        summary.to_do += [
            f"You: move {home} to {name} by a secure channel, as it holds a private key.",
            f"{name}: put your files into data/ there, and start the folder. You should also run "
            f"{command_text('key', '.')}, for a key that the server has never seen. That gives "
            "another roster, so the others may wait for it.",
        ]
    consortium.ask_sites_to_accept(roster, summary, but=name)


def _replace_key(
    changes: Transaction, consortium: Consortium, name: str, key: PublicKey, summary: Summary
) -> None:
    """Admit a member's new key, and revoke its old one."""
    roster = replace(consortium.roster, keys=consortium.roster.keys | {name: key})
    if name in consortium.local_sites:
        keys = consortium.site_folders[name] / "keys"
        if not key_in_roster(keys, name, roster):
            raise InputError(
                f"{name} runs on this machine, and {keys} lacks that key's other half."
            )
    else:
        summary.to_do.append(f"You: check that fingerprint with {name} by telephone.")

    if key == consortium.roster.keys.get(name):
        summary.done.append(f"{name} has the key {key_fingerprint(key)} already.")
    else:
        summary.done.append(f"{name} now has the key {key_fingerprint(key)}.")
        summary.done.append("The gate refuses its old key from now on.")
    consortium.publish(changes, roster, summary)
    consortium.ask_sites_to_accept(roster, summary)
    for run, sites in consortium.unfinished_runs().items():
        if name in sites:
            summary.to_do.append(f"You: resume the unfinished run {run} once all have accepted.")
    register_key(changes, consortium, name, key)


def _read_public_key(path: Path, name: str, consortium: Consortium) -> PublicKey:
    """Return the key from the file that a site has sent, if it is fit to be that site's."""
    keys = Roster.read(path).keys
    if list(keys) != [name]:
        raise InputError(f"{path} must have the key of {name} alone, but names {some(keys)}.")
    key = keys[name]
    if not isinstance(key.curve, ec.SECP256R1):
        raise InputError(f"{path}: masks need a key of 256 bits. `fedsift deploy key` makes one.")
    check_keys(list((consortium.roster.keys | keys).items()), path)
    return key


def _check_data(data: Path, consortium: Consortium) -> None:
    """Refuse a local site's data if it is absent, of another kind, or another site's."""
    if not os.path.exists(data):  # noqa: PTH110  (Path.exists raises on a name that is too long)
        raise InputError(f"--data: {data} does not exist.")
    for site in consortium.manifest.sites:
        if (consortium.folder / site.data).resolve() == data.resolve():
            raise InputError(f"--data: {data} is the data of {site.name}.")
    expected = Path(str(consortium.settings.get("data.path", ""))).suffix
    suffix = data.suffix.lower()
    if data.is_file() and suffix != expected and (expected or suffix == ".mat"):
        kind = f"{expected} files" if expected else "tables or images"
        raise InputError(f"--data: the other sites have {kind}, and {data.name} is none.")
