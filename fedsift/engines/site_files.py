"""Move the sites' files between the run folder and a cluster's worker, which may not see it.

The files travel with each message. The run folder stays their only home, so a worker can be lost
at any moment.
"""

from pathlib import Path

from fedsift.core.errors import StoreError
from fedsift.messages import Call
from fedsift.store.files import batched_writes, write_durably
from fedsift.store.run_folder import RunFolder

SiteFiles = dict[str, dict[str, bytes]]
"""For each site, the contents of its files by their names."""


def files_to_send(folder: RunFolder, call: Call) -> SiteFiles:
    """Return the state that each site is to go on from, and any audit of a stopped run."""
    by_site: SiteFiles = {}
    for site, versions in call.sites.items():
        files = folder.site(site).saved_audits()
        if versions and versions[0]:
            path = folder.site(site).state_path(versions[0])
            files[path.name] = _read(path)
        by_site[site] = files
    return by_site


def write_files(folder: RunFolder, by_site: SiteFiles) -> None:
    """Write each site's files into its folder, as one batch."""
    with batched_writes():
        for site, files in by_site.items():
            for name, content in files.items():
                write_durably(folder.site(site).path / name, content)


def files_to_return(folder: RunFolder, call: Call, received: SiteFiles) -> SiteFiles:
    """Return the files that the sites have added to a worker's scratch folder, or changed there."""
    written: SiteFiles = {}
    for site in call.sites:
        for path in folder.site(site).path.glob("[!.]*"):
            content = _read(path)
            if content != received.get(site, {}).get(path.name):
                written.setdefault(site, {})[path.name] = content
    return written


def store_returned_files(
    folder: RunFolder, call: Call, sent: SiteFiles, returned: SiteFiles
) -> None:
    """Leave the run folder as the sites would have, had they written there.

    Raises:
        StoreError: A person has changed an audit since it was ``sent``.
    """
    for site, files in returned.items():
        site_folder = folder.site(site)
        if site_folder.audit_path.name not in files:
            continue
        is_unchanged = site_folder.saved_audits().items() <= sent[site].items()
        if not is_unchanged:
            raise StoreError(f"{site_folder.audit_path} was changed while the run went on.")
    write_files(folder, returned)
    for site in returned:
        folder.site(site).keep_only({call.exchange, *call.sites[site]})


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise StoreError(f"{path} is missing or damaged ({error.strerror}).") from None
