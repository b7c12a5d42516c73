"""The sites' files, carried with each message to a worker that may not see the run folder.

The run folder stays their only home, so a worker can be lost at any moment.
"""

from pathlib import Path

from fedsift.errors import StoreError
from fedsift.messages.records import Order
from fedsift.store.files import write_durably
from fedsift.store.run_folder import RunFolder

Parcel = dict[str, dict[str, bytes]]
"""By site, its files by name."""


def outgoing(folder: RunFolder, order: Order) -> Parcel:
    """Return the state that each site is to go on from."""
    paths = {s: folder.site(s).state_path(v[0]) for s, v in order.sites.items() if v[0]}
    return {site: {path.name: _read(path)} for site, path in paths.items()}


def unpack(folder: RunFolder, parcel: Parcel) -> None:
    for site, files in parcel.items():
        for name, content in files.items():
            write_durably(folder.site(site).path / name, content)


def returning(folder: RunFolder, order: Order, received: Parcel) -> Parcel:
    """Return what the sites have written into a worker's scratch folder."""
    return {
        site: {path.name: _read(path) for path in paths}
        for site in order.sites
        if (
            paths := [
                p for p in folder.site(site).path.glob("*") if p.name not in received.get(site, ())
            ]
        )
    }


def store(folder: RunFolder, order: Order, parcel: Parcel) -> None:
    """Leave the run folder as the sites would have, had they written there."""
    unpack(folder, parcel)
    for site in parcel:
        folder.site(site).keep_only({order.exchange, *order.sites[site]})


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise StoreError(f"{path} is missing or damaged ({error.strerror}).") from None
