"""The server's view of its consortium: who belongs to it, and how a new roster reaches them.

``add``, ``remove``, ``renew`` and ``upgrade`` each change one thing, and end with `publish`.
"""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from fedsift.config.converters import to_list
from fedsift.config.sources import gather
from fedsift.core.errors import InputError, some
from fedsift.deploy.folder.certificates import read_certificates
from fedsift.deploy.folder.keys import SITE_KEY, read_roster_at
from fedsift.deploy.folder.manifest import FILE_NAME, Manifest, SiteEntry
from fedsift.deploy.folder.progress_file import RunProgress
from fedsift.deploy.folder.roster import ROSTER_FILE, Roster
from fedsift.deploy.inspection.connectivity import Connectivity
from fedsift.deploy.setup.acceptance import install_roster, key_in_roster
from fedsift.deploy.setup.generated import PACKAGE, update_generated_files
from fedsift.deploy.setup.summary import Summary, command_text
from fedsift.deploy.setup.transaction import Transaction
from fedsift.store.config_file import read_settings
from fedsift.store.files import names_in


class Consortium:
    """A deployment's folder at the server, as it is before a command changes it.

    Attributes:
        folder: The folder that ``deploy init`` wrote.
        manifest: Its deployment.toml, which lists the *local* sites. All others are *remote*.
        server: The server's folder in it.
        keys: The server's keys/ folder.
        next_keys: Where a renewal keeps the certificate that is not in use yet.
        run_toml: The run's settings.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder)
        if not self.manifest.server:
            raise InputError(
                f"{folder} is a site's folder. This command is for the server's, which "
                "`fedsift deploy init` wrote."
            )
        self.server = folder / self.manifest.server.folder
        self.keys = self.server / "keys"
        self.next_keys = self.keys / "next"
        self.run_toml = self.server / "run.toml"

    @cached_property
    def roster(self) -> Roster:
        """The admitted sites' keys, the server's address, and all authorities that sites need."""
        authorities = read_certificates(self.keys / "ca.pem")
        if self.next_keys.exists():
            authorities += read_certificates(self.next_keys / "ca.pem")
        address = f"{self.manifest.host}:{self.manifest.port}"
        return Roster(read_roster_at(self.keys).keys, authorities, address)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The content of run.toml, under dotted keys."""
        return gather(self.run_toml)

    @property
    def run_sites(self) -> list[str]:
        """The sites that run.toml names. Its user may have left out one that is admitted."""
        return _site_names(self.settings)

    @property
    def local_sites(self) -> dict[str, SiteEntry]:
        """The sites that the server's manifest starts, by name."""
        return {site.name: site for site in self.manifest.sites}

    @cached_property
    def site_folders(self) -> dict[str, Path]:
        """The folders on this machine by their site's name, also those of remote and past sites."""
        folders: dict[str, Path] = {}
        for path in sorted(self.folder.glob(f"sites/[!.]*/{FILE_NAME}")):
            for site in Manifest.read(path.parent).sites:
                folders.setdefault(site.name, path.parent)
        for site in self.manifest.sites:
            folders[site.name] = self.folder / site.folder
        return folders

    def known_sites(self) -> Iterator[SiteEntry]:
        """Yield the admitted sites whose manifest is on this machine, the local ones first."""
        yield from self.manifest.sites
        for name, home in self.site_folders.items():
            if name in self.roster.keys and name not in self.local_sites:
                yield from Manifest.read(home).sites

    def operators_folders(self, roster: Roster) -> dict[str, Path]:
        """Return the folders of the members that follow the server without an act of their own.

        Those are the local sites, and remote sites whose folder still waits to be handed over.
        """
        return {
            name: home
            for name, home in self.site_folders.items()
            if name in roster.keys and (name in self.local_sites or _waits(home, name, roster))
        }

    def unfinished_runs(self) -> dict[str, list[str]]:
        """Return the sites of each run that has opened and not finished, by the run's name."""
        return {
            path.parent.name: _site_names(read_settings(path.parent))
            for path in sorted(self.server.glob("runs/*/config.toml"))
            if not path.with_name("result.json").exists()
        }

    def live_runs(self) -> dict[str, list[str]]:
        """Return the same for the run that is going on, which has no folder until it has opened."""
        progress = RunProgress.read(self.server / "runs")
        if not progress or not progress.is_alive:
            return {}
        was_just_stopped = Connectivity.ask(self.folder, self.manifest).server_is_down
        return {} if was_just_stopped else {progress.run: progress.sites}

    def publish(self, changes: Transaction, roster: Roster, summary: Summary) -> None:
        """Write roster.txt, and install the roster in the operator's own sites' folders."""
        changes.write(self.server / ROSTER_FILE, roster.text())
        folders = self.operators_folders(roster)
        for name, home in folders.items():
            install_roster(changes, home, name, roster, summary)
        if folders:
            summary.done.append(f"Installed the roster on this machine, for {some(folders)}.")
        summary.fingerprint = roster.fingerprint

    def update_own_files(self, changes: Transaction, manifest: Manifest, summary: Summary) -> bool:
        """Update the server's generated files, and say whether any has changed."""
        had_image = (self.folder / PACKAGE).exists()
        rewritten = update_generated_files(changes, self.folder, manifest, summary)
        if had_image and PACKAGE in rewritten:
            summary.to_do.append(
                "Every remote site: upgrade, as image/ now holds another fedsift than before, and "
                f"all machines need the same. Send it {self.folder / 'image'}. It installs that, "
                f"and runs {command_text('upgrade', '.')} in its folder."
            )
        return bool(rewritten)

    def ask_sites_to_accept(self, roster: Roster, summary: Summary, but: str = "") -> bool:
        """Add the steps by which the remote sites, ``but`` for one, take up the published roster.

        Returns:
            Whether there is any such site.
        """
        remote = [name for name in roster.keys if name not in self.local_sites and name != but]
        if not remote:
            return False
        has_moved = roster.address != self.roster.address
        restart = "and then restart the site" if has_moved else "which needs no restart"
        summary.to_do += [
            f"You: send {self.server / ROSTER_FILE} to {some(sorted(remote))}. It is no secret.",
            f"Each of them: run {command_text('accept', '.', ROSTER_FILE)} in the site's folder, "
            f"{restart}. All must see the fingerprint {roster.fingerprint}.",
        ]
        return True


def _waits(home: Path, name: str, roster: Roster) -> bool:
    """Say whether a remote site's folder has never served, and is not an outdated copy."""
    if names_in(home / "runs"):
        return False
    keys = home / "keys"
    return not (keys / SITE_KEY).exists() or key_in_roster(keys, name, roster) == keys / SITE_KEY


def _site_names(settings: dict[str, Any]) -> list[str]:
    return [str(name) for name in to_list(settings.get("sites.names", []))]
