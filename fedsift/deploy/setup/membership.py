"""``fedsift deploy add`` and ``remove``: admit a site or its new key, and revoke a site."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import ec

from fedsift.config.converters import to_mapping
from fedsift.config.parse import parse
from fedsift.config.sources import gather
from fedsift.core.errors import InputError, nearest, some
from fedsift.deploy.folder.arguments import AnyPath, absolute
from fedsift.deploy.folder.keys import (
    ROSTER,
    SITE_KEY,
    PrivateKey,
    generate_key,
    read_key_files,
    write_private_key,
)
from fedsift.deploy.folder.manifest import FILE_NAME, LOOPBACK, SiteEntry
from fedsift.deploy.folder.roster import PublicKey, Roster, check_keys, key_fingerprint, key_line
from fedsift.deploy.setup import toml_edits
from fedsift.deploy.setup.acceptance import install_roster, key_in_roster
from fedsift.deploy.setup.consortium import Consortium
from fedsift.deploy.setup.site_setup import (
    MAX_SITES,
    MIN_SITES,
    TERMS_FILE,
    SiteTerms,
    check_site_name,
    site_entry,
    terms_for,
    write_site_folder,
)
from fedsift.deploy.setup.summary import Summary, command_text
from fedsift.deploy.setup.transaction import Transaction, transaction
from fedsift.store.files import folder_names, names_in

_KEYS_BY_SITE = ("sites.trainers", "noise.kinds", "noise.rates")  # settings that may name a site
_RESTART_STEP = (
    "You: if this machine's services are up, stop them (under Docker, with `docker compose down "
    "--remove-orphans`). They start as usual with the next run."
)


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
        public_key = _read_site_key(absolute(key), name, consortium) if key else None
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


def remove(folder: AnyPath, name: str, *, force: bool = False) -> Summary:
    """Revoke a site. Its folder, its data and all runs stay as they are.

    Args:
        folder: The deployment's folder at the server.
        name: The site's name.
        force: Remove it even if an unfinished run or ``privacy.least-sites`` needs it.

    Raises:
        InputError: There is no such site, too few would remain, or a run still needs it.
    """
    folder = absolute(folder)
    with transaction(folder) as changes:
        consortium = Consortium(folder)
        _check_removal(consortium, name, force)
        summary = Summary([f"Removed {name}. The gate refuses its key from now on."])
        home = consortium.site_folders.get(name)
        if home:
            summary.done.append(
                f"Its folder, {home}, is untouched. It may have the only copy of the site's audit."
            )

        _revoke_keys(changes, consortium, name)
        members = {site: key for site, key in consortium.roster.keys.items() if site != name}
        roster = replace(consortium.roster, keys=members)
        consortium.publish(changes, roster, summary)
        consortium.ask_sites_to_accept(roster, summary)

        if name in consortium.local_sites:
            changes.write(folder / FILE_NAME, toml_edits.without_site(folder / FILE_NAME, name))
        remaining = [site for site in consortium.manifest.sites if site.name != name]
        manifest = consortium.manifest.model_copy(update={"sites": remaining})
        if consortium.update_own_files(changes, manifest, summary):
            summary.to_do.append(_RESTART_STEP)
        for setting in _settings_that_name(consortium, name):
            summary.to_do.append(f"You: take {name} out of {setting} in {consortium.run_toml}.")
        run_sites = [site for site in consortium.run_sites if site != name]
        _set_run_sites(changes, consortium, run_sites, summary)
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
        _explain_handover(consortium, name, home, roster, private_key is None, summary)
    if consortium.update_own_files(changes, manifest, summary):
        summary.to_do.append(_RESTART_STEP)

    run_sites = list(dict.fromkeys([*consortium.run_sites, name]))
    _set_run_sites(changes, consortium, run_sites, summary)
    _register_key(changes, consortium, name, public_key)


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

    home = _unused_path(consortium.folder / "sites", site.name, "")
    draft = changes.draft(home)
    keys = draft / "keys"
    keys.mkdir(parents=True)
    (keys / ROSTER).write_bytes(roster.key_lines().encode())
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


def _explain_handover(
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
    _register_key(changes, consortium, name, key)


def _read_site_key(path: Path, name: str, consortium: Consortium) -> PublicKey:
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


def _check_removal(consortium: Consortium, name: str, force: bool) -> None:
    """Refuse to remove a site that is unknown, or that the present or next run needs."""
    members = sorted({*consortium.roster.keys, *consortium.run_sites, *consortium.local_sites})
    if name not in members:
        raise InputError(f"No site is called {name!r}. {nearest(name, members)}")

    remaining = len(members) - 1
    if remaining < MIN_SITES:
        raise InputError(
            f"A deployment needs {MIN_SITES} sites, so add another before you remove {name}. To "
            f"shut it out at once, delete its key from {consortium.keys / 'sites'}."
        )
    if force:
        return
    for where, least_sites in _least_sites(consortium, name).items():
        if remaining < least_sites:
            raise InputError(
                f"{remaining} sites would remain, but {where} has privacy.least-sites="
                f"{least_sites}, so no run could start. Add a site first, or have that lowered. "
                "--force removes the site regardless."
            )
    runs = [run for run, sites in consortium.unfinished_runs().items() if name in sites]
    if runs:
        raise InputError(
            f"{name} takes part in an unfinished run ({some(runs)}), which may be unable to "
            "finish without it. Finish that first. --force removes the site regardless."
        )


def _least_sites(consortium: Consortium, leaving: str) -> dict[str, int]:
    """Return ``privacy.least-sites`` of the run and of each site that stays, by where it is set."""
    sources = {"run.toml": consortium.settings}
    for site in consortium.known_sites():
        if site.name != leaving:
            sources[f"the manifest of {site.name}"] = gather(site.require)
    values = {where: str(source.get("privacy.least-sites")) for where, source in sources.items()}
    return {where: int(value) for where, value in values.items() if value.isdecimal()}


def _settings_that_name(consortium: Consortium, name: str) -> list[str]:
    """Return the keys of run.toml that have a value for this site in particular."""
    keys = []
    for key in _KEYS_BY_SITE:
        with suppress(ValueError):  # The text is a list, which names no site.
            by_site = to_mapping(consortium.settings.get(key))
            if isinstance(by_site, dict) and name in by_site:
                keys.append(key)
    return keys


def _set_run_sites(
    changes: Transaction, consortium: Consortium, names: list[str], summary: Summary
) -> None:
    """Write the sites into run.toml, and say what that means for the runs that exist."""
    changes.write(consortium.run_toml, toml_edits.with_site_names(consortium.run_toml, names))
    for run, sites in consortium.unfinished_runs().items():
        if sites != names:
            own_sites = f"sites.names={','.join(sites)}"
            resume = command_text("up", consortium.folder, own_sites, f"--run={run}", "--resume")
            summary.done.append(
                f"The unfinished run {run} keeps its sites. To resume it: {resume}."
            )
    summary.to_do.append(
        f"You: start a run of {some(names)}. If there has been one, give this a new name, with "
        "--run, or FEDSIFT_RUN under Docker."
    )


def _register_key(changes: Transaction, consortium: Consortium, name: str, key: PublicKey) -> None:
    """Make a key the only one with which the gate admits a site."""
    emptied_files = _revoke_keys(changes, consortium, name)
    if emptied_files:
        path = emptied_files[0]
    else:
        path = _unused_path(consortium.keys / "sites", name, ".pub")
    changes.write(path, key_line(name, key))


def _revoke_keys(changes: Transaction, consortium: Consortium, name: str) -> list[Path]:
    """Take a site's keys out of the server's keys/sites/. Return the files that had no other."""
    emptied_files = []
    for path, keys in read_key_files(consortium.keys).items():
        if name not in keys:
            continue
        others = Roster({site: key for site, key in keys.items() if site != name})
        if others.keys:
            changes.write(path, others.key_lines())
        else:
            changes.delete(path)
            emptied_files.append(path)
    return emptied_files


def _unused_path(parent: Path, name: str, suffix: str) -> Path:
    """Return a safe path for a site's file or folder, which is new even if case is ignored."""
    taken = {entry.casefold() for entry in names_in(parent)}
    stem = folder_names([name])[name]
    candidate = stem
    number = 1
    while f"{candidate}{suffix}".casefold() in taken:
        number += 1
        candidate = f"{stem}~{number}"
    return parent / f"{candidate}{suffix}"
