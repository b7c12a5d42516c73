"""``fedsift deploy init``: a folder for the server, and one to hand to each site."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

from fedsift.config.graph_file import npz_table_settings
from fedsift.config.implied import with_audit_defaults
from fedsift.config.parse import parse
from fedsift.config.schema import AT_SITES, Config, DataSettings, as_tuple
from fedsift.config.sources import FORMAT, gather, is_setting
from fedsift.core.errors import InputError, some
from fedsift.data.paths import expand_paths, relative_names, site_names
from fedsift.deploy.folder.arguments import parse_address
from fedsift.deploy.folder.certificates import write_server_keys
from fedsift.deploy.folder.keys import write_rosters, write_site_keys
from fedsift.deploy.folder.manifest import LOOPBACK, Manifest, ServerEntry
from fedsift.deploy.folder.roster import ROSTER_FILE
from fedsift.deploy.setup.consortium import Consortium
from fedsift.deploy.setup.generated import write_generated_files
from fedsift.deploy.setup.site_setup import (
    MAX_SITES,
    MIN_SITES,
    TERMS_FILE,
    SiteTerms,
    check_site_name,
    prepare_for_container,
    site_entry,
    terms_for,
    write_site_folder,
)
from fedsift.store.files import folder_names

# The keys that name a file which only the server reads.
_SERVER_FILE_KEYS = ("data.test", "privacy.public", "model.weights")


def create(
    words: Sequence[str], label: str | None, remote: Sequence[str], address: str | None, out: Path
) -> Manifest:
    """Check a deployment's settings, and then write its whole folder or none of it.

    Args:
        words: The data of each site on this machine, mixed with ``KEY=VALUE`` words and TOML files.
        label: The label's column, unless a setting names it.
        remote: The names of the sites on other machines.
        address: The server's ``HOST[:PORT]`` as the sites reach it. By default, loopback.
        out: The folder to write, which must be new or empty.

    Returns:
        The manifest of the server and of the sites on this machine.
    """
    if os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Choose another folder.")
    host, port = parse_address(address or LOOPBACK[0])
    files = [word for word in words if not is_setting(word)]
    user_settings = with_audit_defaults(gather(*filter(is_setting, words)))
    user_settings = gather(user_settings, {"data.label": label or user_settings.get("data.label")})
    local_data, user_settings = _local_sites(files, user_settings)
    names = [*local_data, *remote]
    _check_names(names)
    config = parse(user_settings | {"sites.names": names})
    if not remote:
        _check_files(config, list(local_data.values()))

    settings = config.flat()
    if "strategy.name" not in user_settings:  # a trainer may prefer another for the sites' data
        del settings["strategy.name"]
    server = ServerEntry(folder="server", files=_pop_server_files(settings))
    terms = terms_for(config)
    manifest = Manifest(host=host, port=port, server=server)
    settings.pop("privacy.total-epsilon", None)  # the sites enforce it, across runs
    site_data = {name: local_data.get(name) for name in names}

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".fedsift-") as scratch:
        draft = Path(scratch, "deployment")
        _write_deployment(draft, manifest, settings, terms, site_data)
        with suppress(FileNotFoundError):
            out.rmdir()
        shutil.move(draft, out)
    return manifest


def _write_deployment(
    root: Path,
    manifest: Manifest,
    settings: dict[str, Any],
    terms: SiteTerms,
    site_data: dict[str, Path | None],
) -> None:
    """Write the server's folder and each site's, and add the local sites to the manifest.

    ``site_data`` has each site's data by its name, or None for a remote site.
    """
    authority = write_server_keys(root / "server/keys", manifest.host)
    config_text = tomli_w.dumps({"format": FORMAT} | settings)
    (root / "server/run.toml").write_text(config_text, "utf-8")
    terms.write(root / "server" / TERMS_FILE)

    folders = folder_names(site_data)
    homes = {name: root / "sites" / folder for name, folder in folders.items()}
    for name, home in homes.items():
        registered_key = root / f"server/keys/sites/{home.name}.pub"
        write_site_keys(home / "keys", authority, name, registered_key)
    write_rosters(root / "server/keys", [home / "keys" for home in homes.values()])

    for name, data in site_data.items():
        site = site_entry(name, data, terms)
        write_site_folder(homes[name], site, manifest)
        if data:
            manifest.sites.append(site.model_copy(update={"folder": f"sites/{folders[name]}"}))
    manifest.write(root)
    write_generated_files(root, manifest, root)
    (root / "server" / ROSTER_FILE).write_text(Consortium(root).roster.text(), "utf-8")
    prepare_for_container(root / "server")


def _local_sites(
    files: list[str], settings: dict[str, Any]
) -> tuple[dict[str, Path], dict[str, Any]]:
    """Find the data of each site on this machine.

    Returns:
        Each such site's path, and the settings with a ``data.path`` that leaves it to the sites.
    """
    data = DataSettings.model_validate({"path": files or settings.get("data.path")})
    if data.is_deployed():
        return {}, settings
    patterns = [str(Path(path).expanduser()) for path in as_tuple(data.path)]
    paths = expand_paths(patterns, "data.path")
    suffixes = {
        DataSettings(path=str(path), graph=not npz_table_settings(str(path))).suffix()
        for path in paths
    }
    array_suffixes = suffixes & {".mat", ".npz"}
    if array_suffixes and len(suffixes) > 1:
        raise InputError(f"The sites' files are of different kinds: {some(sorted(suffixes))}.")

    settings = settings | {"data.path": f"{AT_SITES}*{''.join(array_suffixes)}"}
    for path in paths:
        for key, value in npz_table_settings(str(path)).items():
            settings.setdefault(key, value)
    if not paths:
        return {}, settings
    is_file = dict(zip(relative_names(paths), map(Path.is_file, paths), strict=True))
    names = site_names(is_file)
    return {name: path.absolute() for name, path in zip(names, paths, strict=True)}, settings


def _check_names(names: list[str]) -> None:
    if not MIN_SITES <= len(names) <= MAX_SITES:
        raise InputError(
            f"A deployment has {MIN_SITES} to {MAX_SITES} sites, not {len(names)}. Give a file or "
            "a folder of images for each site on this machine, and --remote NAME for each of the "
            "others."
        )
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"Two sites are called {name!r}.")
        check_site_name(name)


def _check_files(config: Config, paths: list[Path]) -> None:
    """Read the files as a simulation would, so that bad input is refused now, and in full."""
    data = config.data
    if data.is_table() and not (data.edges or data.decisions or config.model.backbone):
        from fedsift.sim.simulation import simulate

        as_simulation = {
            "data.path": [str(path) for path in paths],
            "sites.names": None,
            "privacy.total-epsilon": None,
        }
        simulate(parse(gather(config.flat(), as_simulation, "device=cpu")))


def _pop_server_files(settings: dict[str, Any]) -> dict[str, str]:
    """Take the server's files out of the settings, as their paths differ in a container."""
    files = {}
    for key in _SERVER_FILE_KEYS:
        path = settings.get(key)
        if not path:
            continue
        if key == "model.weights" and not os.path.isabs(path):  # noqa: PTH117
            continue  # it names published weights, and no file
        if not isinstance(path, str) or not os.path.exists(path):  # noqa: PTH110
            raise InputError(f"{key}: a deployment needs one file or folder here, not {path}.")
        files[key] = settings.pop(key)
    return files
