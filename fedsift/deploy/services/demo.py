"""The deployment that runs when none is named: digits at three sites, with noisy labels."""

from pathlib import Path

from fedsift.core.seeds import generator
from fedsift.deploy.folder.manifest import Manifest, ServerEntry, SiteEntry
from fedsift.store.files import write_atomically

SITES = ("site-0", "site-1", "site-2")
SETTINGS = (
    "data.path=sites:*",
    f"sites.names={','.join(SITES)}",
    "data.label=digit",
    "noise.kind=symmetric",  # as in the demo of ``fedsift run``
    "audit.judge=model",
    "privacy.level=auto",
)
MANIFEST = Manifest(
    server=ServerEntry(folder="server"),
    sites=[SiteEntry(name=name, folder=f"sites/{name}", data=f"data/{name}") for name in SITES],
    demo=True,
)


def write_site_data(site: str, folder: Path) -> None:
    """Write a site's third of the digits, unless the folder has data already."""
    if any(folder.glob("[!.]*")):
        return
    from sklearn.datasets import load_digits

    digits = load_digits(as_frame=True).frame.rename(columns={"target": "digit"}).astype(int)
    site_of_row = generator(0, "demo").permutation(len(digits)) % len(SITES)
    site_rows = digits[site_of_row == SITES.index(site)]
    write_atomically(folder / "digits.csv", site_rows.to_csv(index=False))
