"""A new site's folder, and the terms on which it takes part. ``init`` and ``add`` share them."""

from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import BaseModel, ValidationError

from fedsift.config.schema import Config
from fedsift.config.sources import FORMAT, read_toml
from fedsift.config.user_code import references_in
from fedsift.core.errors import InputError
from fedsift.deploy.docker.image import container_user
from fedsift.deploy.folder.manifest import Manifest, SiteEntry
from fedsift.deploy.folder.roster import is_site_name
from fedsift.deploy.setup.generated import write_generated_files
from fedsift.deploy.setup.transaction import give_to_user
from fedsift.store.files import PRIVATE_FOLDER

MIN_SITES = 2
MAX_SITES = 500
TERMS_FILE = "site-terms.toml"  # in the server's folder

_REMOTE_DATA = "data"  # the folder in which a remote site puts its files

# If these keys are set, each site requires their values of every run.
_REQUIRED_KEYS = (
    "data.label",
    "data.true-label",
    "data.drop",
    "privacy.level",
    "privacy.transcript",
    "privacy.epsilon",
    "privacy.delta",
    "privacy.total-epsilon",
)


_TERMS_HEADER = """\
# What `fedsift deploy init` wrote into each site's deployment.toml. `fedsift deploy add` gives it
# to a new site, if no other site's deployment.toml is on this machine.
"""


class SiteTerms(BaseModel, extra="forbid"):
    """What a site requires of a run, and the code that it allows, as in its `SiteEntry`."""

    require: dict[str, Any] = {}
    allow: list[str] = []

    def write(self, path: Path) -> None:
        """Keep the terms at the server, for the sites that join later."""
        content = tomli_w.dumps({"format": FORMAT} | self.model_dump())
        path.write_text(_TERMS_HEADER + content, "utf-8")

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read what `write` has written. Raise `InputError` if it is invalid."""
        try:
            return cls.model_validate(read_toml(path))
        except ValidationError:
            raise InputError(
                f"{path} may have only a table `require` and a list `allow`."
            ) from None


def terms_for(config: Config) -> SiteTerms:
    """Return the terms that admit a run with these settings, and no less private one."""
    settings = config.flat()
    required = {key: settings[key] for key in _REQUIRED_KEYS if settings.get(key)}
    required["privacy.least-rows"] = config.privacy.least_rows
    required["privacy.least-sites"] = config.privacy.least_sites
    if config.privacy.epsilon:
        required["privacy.unit"] = config.privacy.unit
    if "privacy.total-epsilon" in required:  # the total already bounds each run's ε
        del required["privacy.epsilon"]
    return SiteTerms(require=required, allow=references_in(settings))


def check_site_name(name: str) -> None:
    """Raise `InputError` for a name that a roster cannot hold."""
    if not is_site_name(name):
        raise InputError(f"{name!r} cannot be the name of a site.")


def site_entry(name: str, data: Path | None, terms: SiteTerms) -> SiteEntry:
    """Return a site as its own manifest lists it. ``data`` is None for a remote site."""
    data_path = str(data or _REMOTE_DATA)
    return SiteEntry(name=name, folder=".", data=data_path, **terms.model_dump())


def write_site_folder(home: Path, site: SiteEntry, server: Manifest) -> None:
    """Complete the folder of a site whose keys/ has been written.

    Args:
        home: The site's folder.
        site: The result of `site_entry`.
        server: The server's manifest, which has its address.
    """
    if site.data == _REMOTE_DATA:
        (home / _REMOTE_DATA).mkdir(PRIVATE_FOLDER)
    manifest = Manifest(host=server.host, port=server.port, sites=[site])
    manifest.write(home)
    write_generated_files(home, manifest, home)
    prepare_for_container(home)


def prepare_for_container(folder: Path) -> None:
    """Make runs/, and give root's files to the user that containers run as."""
    (folder / "runs").mkdir()
    give_to_user(folder, *container_user())
