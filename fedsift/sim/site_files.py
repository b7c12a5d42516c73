"""The sites' files, carried with each message to a worker that may not see the run folder.

The run folder stays their only home, so a worker can be lost at any moment.
"""

from pathlib import Path

from fedsift.core.errors import StoreError
from fedsift.runtime.records import Call
from fedsift.store.files import write_durably
from fedsift.store.run_folder import RunFolder

SiteFiles = dict[str, dict[str, bytes]]
"""By site, its files by name."""


def outgoing(folder: RunFolder, call: Call) -> SiteFiles:
    """Return the state that each site is to go on from."""
    paths = {s: folder.site(s).state_path(v[0]) for s, v in call.sites.items() if v[0]}
    return {site: {path.name: _read(path)} for site, path in paths.items()}


def unpack(folder: RunFolder, by_site: SiteFiles) -> None:
    for site, files in by_site.items():
        for name, content in files.items():
            write_durably(folder.site(site).path / name, content)


def returning(folder: RunFolder, call: Call, received: SiteFiles) -> SiteFiles:
    """Return what the sites have written into a worker's scratch folder."""
    return {
        site: {path.name: _read(path) for path in paths}
        for site in call.sites
        if (
            paths := [
                p for p in folder.site(site).path.glob("*") if p.name not in received.get(site, ())
            ]
        )
    }


def store(folder: RunFolder, call: Call, by_site: SiteFiles) -> None:
    """Leave the run folder as the sites would have, had they written there."""
    unpack(folder, by_site)
    for site in by_site:
        folder.site(site).keep_only({call.exchange, *call.sites[site]})


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise StoreError(f"{path} is missing or damaged ({error.strerror}).") from None
