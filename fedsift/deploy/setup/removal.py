"""``fedsift deploy remove``: revoke a site."""

from contextlib import suppress
from dataclasses import replace

from fedsift.config.converters import to_mapping
from fedsift.config.sources import gather
from fedsift.core.errors import InputError, nearest, some
from fedsift.deploy.folder.arguments import AnyPath, absolute
from fedsift.deploy.folder.manifest import FILE_NAME
from fedsift.deploy.setup import toml_edits
from fedsift.deploy.setup.consortium import Consortium
from fedsift.deploy.setup.membership import (
    RESTART_STEP,
    revoke_keys,
    set_run_sites,
)
from fedsift.deploy.setup.site_setup import (
    MIN_SITES,
)
from fedsift.deploy.setup.summary import Summary
from fedsift.deploy.setup.transaction import transaction

_KEYS_BY_SITE = ("sites.trainers", "noise.kinds", "noise.rates")  # settings that may name a site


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

        revoke_keys(changes, consortium, name)
        members = {site: key for site, key in consortium.roster.keys.items() if site != name}
        roster = replace(consortium.roster, keys=members)
        consortium.publish(changes, roster, summary)
        consortium.ask_sites_to_accept(roster, summary)

        if name in consortium.local_sites:
            changes.write(folder / FILE_NAME, toml_edits.without_site(folder / FILE_NAME, name))
        remaining = [site for site in consortium.manifest.sites if site.name != name]
        manifest = consortium.manifest.model_copy(update={"sites": remaining})
        if consortium.update_own_files(changes, manifest, summary):
            summary.to_do.append(RESTART_STEP)
        for setting in _settings_that_name(consortium, name):
            summary.to_do.append(f"You: take {name} out of {setting} in {consortium.run_toml}.")
        run_sites = [site for site in consortium.run_sites if site != name]
        set_run_sites(changes, consortium, run_sites, summary)
    return summary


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
    sites_by_run = consortium.unfinished_runs() | consortium.live_runs()
    runs = [run for run, sites in sites_by_run.items() if name in sites]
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
