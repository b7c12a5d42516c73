"""What ``deploy check`` and ``deploy status`` both ask of a folder's keys, and of the gate."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fedsift.core.errors import InputError, counted, some
from fedsift.deploy.folder.keys import read_roster_at
from fedsift.deploy.folder.manifest import LOOPBACK, Manifest
from fedsift.deploy.network.gate_client import ConnectionProblem, connected_sites

WARNING_DAYS = 60  # before the certificate expires
ROSTER_REMEDY = "Get roster.txt from the server's operator, and run `fedsift deploy accept` on it."


@dataclass(frozen=True)
class Connectivity:
    """Who is connected to the server, as one folder can tell.

    Attributes:
        address: Where the gate was asked.
        members: The sites that the server admits. At a site, those of its roster.
        connected: The sites that are connected, or None if the gate did not say.
        problem: Why it did not, with the address.
        server_is_down: Whether nothing listens at that address.
    """

    address: str
    members: list[str]
    connected: list[str] | None = None
    problem: str = ""
    server_is_down: bool = False

    @classmethod
    def ask(cls, folder: Path, manifest: Manifest) -> Self:
        """Ask the gate, with the keys of the server's folder or of a site's."""
        host = LOOPBACK[0] if manifest.server else manifest.host
        address = f"{host}:{manifest.port}"
        keys = home_of(folder, manifest) / "keys"
        try:
            members = sorted(read_roster_at(keys).keys)
        except InputError:  # The check of the keys reports that.
            members = []
        try:
            return cls(address, members, sorted(connected_sites(address, keys)))
        except ConnectionProblem as problem:
            return cls(address, members, None, str(problem), problem.server_is_down)
        except InputError as error:  # The keys cannot be read.
            return cls(address, members, None, str(error))

    @property
    def absent(self) -> list[str]:
        """The members that are known not to be connected."""
        if self.connected is None:
            return []
        return [name for name in self.members if name not in self.connected]

    def roster_warnings(self) -> list[str]:
        """Return a warning if a site's roster lacks a site that is connected."""
        unknown = [name for name in self.connected or () if name not in self.members]
        if not unknown:
            return []
        cause = f"This site's roster lacks {some(unknown)}"
        return [f"{cause}, so it cannot join a masked run with them. {ROSTER_REMEDY}"]


def home_of(folder: Path, manifest: Manifest) -> Path:
    """Return the folder that has keys/ and runs/: the server's, or else the site's."""
    entry = manifest.server or manifest.sites[0]
    return folder / entry.folder


def expiry_warning(days: int) -> str:
    """Return a warning on a certificate that is valid for so many days, or "" if that is long."""
    remedy = "The server's operator renews it with `fedsift deploy renew`."
    if days < 0:
        return f"The server's certificate has expired. {remedy}"
    if days <= WARNING_DAYS:
        return f"The server's certificate expires in {counted(days, 'day')}. {remedy}"
    return ""
