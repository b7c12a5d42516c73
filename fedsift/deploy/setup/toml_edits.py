"""Edit a deployment's TOML files, and keep their users' comments, order and layout."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomlkit

from fedsift.config.sources import read_toml_text
from fedsift.deploy.folder.manifest import SiteEntry


def with_site_names(run_toml: Path, names: Sequence[str]) -> str:
    """Return the text of a run.toml in which ``sites.names`` lists these sites."""
    document = _parse(run_toml)
    table: Any = document
    key = "sites.names"
    if "names" in document.get("sites", ()):  # as under [sites], where init writes one quoted key
        table = document["sites"]
        key = "names"

    listed = table.get(key)
    if isinstance(listed, list):  # It is edited in place, as its lines may have comments.
        for name in [name for name in listed if name not in names]:
            listed.remove(name)
        listed.extend(name for name in names if name not in listed)
    else:
        table[key] = list(names)
    return document.as_string()


def with_site(manifest_file: Path, site: SiteEntry) -> str:
    """Return the text of a deployment.toml with one more site."""
    document = _parse(manifest_file)
    if not document.get("sites"):  # An empty list is written inline, and a site needs a table.
        document.pop("sites", None)
        document["sites"] = tomlkit.aot()
    sites: Any = document["sites"]
    sites.append(site.model_dump(exclude_none=True))
    return document.as_string()


def without_site(manifest_file: Path, name: str) -> str:
    """Return the text of a deployment.toml without the site of this name."""
    document = _parse(manifest_file)
    sites: Any = document["sites"]
    del sites[[site["name"] for site in sites].index(name)]
    return document.as_string()


def with_address(manifest_file: Path, host: str, port: int) -> str:
    """Return the text of a deployment.toml with another address of the server."""
    document = _parse(manifest_file)
    document["host"] = host
    document["port"] = port
    return document.as_string()


def _parse(path: Path) -> tomlkit.TOMLDocument:
    return tomlkit.parse(read_toml_text(path))
