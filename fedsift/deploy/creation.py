"""``fedsift deploy init``: a folder for the server, and one to hand to each site."""

import os
import re
import shutil
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

from fedsift.config.graph_file import npz_table_settings
from fedsift.config.implied import with_audit_defaults
from fedsift.config.parse import parse
from fedsift.config.schema import AT_SITES, Config, DataSettings, as_tuple
from fedsift.config.sources import FORMAT, gather, is_setting
from fedsift.config.user_code import references_in
from fedsift.core.errors import InputError, some
from fedsift.data.paths import expand_paths, relative_names, site_names
from fedsift.deploy.certificates import write_server_keys
from fedsift.deploy.compose import compose_file, container_user, write_image
from fedsift.deploy.keys import write_rosters, write_site_keys
from fedsift.deploy.manifest import LOOPBACK, PORT, Manifest, ServerEntry, SiteEntry
from fedsift.store.files import PRIVATE_FOLDER, folder_names

MAX_SITES = 500

# The keys that name a file which only the server reads.
_SERVER_FILE_KEYS = ("data.test", "privacy.public", "model.weights")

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
    host, port = _parse_address(address)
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
    manifest = Manifest(host=host, port=port, server=server)
    required = _required_settings(config)
    settings.pop("privacy.total-epsilon", None)  # the sites enforce it, across runs
    allowed_code = references_in(settings)
    sites = [
        SiteEntry(
            name=name,
            folder=".",
            data=str(local_data.get(name, "data")),
            require=required,
            allow=allowed_code,
        )
        for name in names
    ]

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".fedsift-") as scratch:
        draft = Path(scratch, "deployment")
        _write_deployment(draft, manifest, settings, sites, local_data)
        with suppress(FileNotFoundError):
            out.rmdir()
        shutil.move(draft, out)
    return manifest


def _required_settings(config: Config) -> dict[str, Any]:
    """Return the settings without which a site refuses a run."""
    settings = config.flat()
    required = {key: settings[key] for key in _REQUIRED_KEYS if settings.get(key)}
    required["privacy.least-rows"] = config.privacy.least_rows
    required["privacy.least-sites"] = config.privacy.least_sites
    if config.privacy.epsilon:
        required["privacy.unit"] = config.privacy.unit
    if "privacy.total-epsilon" in required:  # the total already bounds each run's ε
        del required["privacy.epsilon"]
    return required


def _write_deployment(
    root: Path,
    manifest: Manifest,
    settings: dict[str, Any],
    sites: list[SiteEntry],
    local_names: Collection[str],
) -> None:
    """Write the server's folder and each site's, and add the local sites to the manifest."""
    authority = write_server_keys(root / "server/keys", manifest.host)
    config_text = tomli_w.dumps({"format": FORMAT} | settings)
    (root / "server/run.toml").write_text(config_text, "utf-8")
    _prepare_for_container(root / "server")

    folders = folder_names([site.name for site in sites])
    sites_by_name = {site.name: site for site in sites}
    for name, folder in folders.items():
        site = sites_by_name[name]
        home = root / "sites" / folder
        registered_key = root / f"server/keys/sites/{folder}.pub"
        write_site_keys(home / "keys", authority, name, registered_key)
        if name in local_names:
            manifest.sites.append(site.model_copy(update={"folder": f"sites/{folder}"}))
        else:
            (home / "data").mkdir(PRIVATE_FOLDER)
        _write_manifest(home, Manifest(host=manifest.host, port=manifest.port, sites=[site]))

    homes = list(root.glob("sites/*"))
    write_rosters(root / "server/keys", [home / "keys" for home in homes])
    for home in homes:
        _prepare_for_container(home)
    _write_manifest(root, manifest)


def _parse_address(address: str | None) -> tuple[str, int]:
    match = re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9.-]*)(?::(\d{1,5}))?", address or LOOPBACK[0])
    if match:
        host = match[1]
        port = int(match[2] or PORT)
        if host != "0.0.0.0" and 0 < port < 2**16:
            return host, port
    raise InputError(f"--address: expected the HOST[:PORT] that sites dial, not {address!r}.")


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
    if not 1 < len(names) <= MAX_SITES:
        raise InputError(
            f"A deployment has 2 to {MAX_SITES} sites, not {len(names)}. Give a file or a folder "
            "of images for each site on this machine, and --remote NAME for each of the others."
        )
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"Two sites are called {name!r}.")
        if not name or not name.isprintable() or name != name.strip():
            raise InputError(f"{name!r} cannot be the name of a site.")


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


def _write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write a manifest, and the compose file and image that run it."""
    manifest.write(folder)
    (folder / "docker-compose.yml").write_text(compose_file(manifest), "utf-8")
    write_image(folder / "image")


def _prepare_for_container(folder: Path) -> None:
    """Make runs/, and give root's files to the user that containers run as."""
    (folder / "runs").mkdir()
    is_root = hasattr(os, "chown") and os.getuid() == 0
    if not is_root:
        return
    for path in [folder, *folder.rglob("*")]:
        with suppress(OSError):
            os.chown(path, *container_user())
