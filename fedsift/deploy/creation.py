"""``fedsift deploy init``: a folder for the server, and one to hand to each site."""

import os
import re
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
from fedsift.config.user_code import references_in
from fedsift.core.errors import InputError, some
from fedsift.data.paths import expand, relative_names, site_names
from fedsift.deploy.compose import compose_file, container_user, write_image
from fedsift.deploy.keys import write_rosters, write_server_keys, write_site_keys
from fedsift.deploy.manifest import LOOPBACK, PORT, Manifest, ServerEntry, SiteEntry
from fedsift.store.files import PRIVATE_FOLDER, folder_names

MAX_SITES = 500

_SERVERS_FILES = ("data.test", "privacy.public", "model.weights")
_REQUIRED = (
    *("data.label", "data.true-label", "data.drop", "privacy.level", "privacy.transcript"),
    *("privacy.epsilon", "privacy.delta", "privacy.total-epsilon"),
)


def create(
    words: Sequence[str], label: str | None, remote: Sequence[str], address: str | None, out: Path
) -> Manifest:
    """Check everything first, and then write the whole folder or none of it."""
    if os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Choose another folder.")
    host, port = _address(address)
    files = [word for word in words if not is_setting(word)]
    given = with_audit_defaults(gather(*filter(is_setting, words)))
    given = gather(given, {"data.label": label or given.get("data.label")})
    local = _local_sites(files, given)
    names = [*local, *remote]
    _check_names(names)
    config = parse(given | {"sites.names": names})
    if not remote:
        _check_files(config, list(local.values()))

    settings = config.flat()
    server = ServerEntry(folder="server", files=_servers_files(settings))
    required = {key: settings[key] for key in _REQUIRED if settings.get(key)}
    required["privacy.least-rows"] = config.privacy.least_rows
    required["privacy.least-sites"] = config.privacy.least_sites
    if config.privacy.epsilon:
        required["privacy.unit"] = config.privacy.unit
    if settings.pop("privacy.total-epsilon", None):  # it is the sites', and bounds each run's ε
        del required["privacy.epsilon"]
    own = references_in(settings)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".fedsift-") as scratch:
        draft = Path(scratch, "deployment")
        manifest = Manifest(host=host, port=port, server=server)
        authority = write_server_keys(draft / "server/keys", host)
        config_text = tomli_w.dumps({"format": FORMAT} | settings)
        (draft / "server/run.toml").write_text(config_text, "utf-8")
        _hand_over(draft / "server")
        for name, folder in folder_names(names).items():
            home, data = draft / "sites" / folder, str(local.get(name, "data"))
            registered = draft / f"server/keys/sites/{folder}.pub"
            write_site_keys(home / "keys", authority, name, registered)
            site = SiteEntry(name=name, folder=".", data=data, require=required, allow=own)
            if name in local:
                manifest.sites.append(site.model_copy(update={"folder": f"sites/{folder}"}))
            else:
                (home / "data").mkdir(PRIVATE_FOLDER)
            _write(home, Manifest(host=host, port=port, sites=[site]))
        homes = list(draft.glob("sites/*"))
        write_rosters(draft / "server/keys", [home / "keys" for home in homes])
        for home in homes:
            _hand_over(home)
        _write(draft, manifest)
        with suppress(FileNotFoundError):
            out.rmdir()
        shutil.move(draft, out)
    return manifest


def _address(address: str | None) -> tuple[str, int]:
    found = re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9.-]*)(?::(\d{1,5}))?", address or LOOPBACK[0])
    if not found or found[1] == "0.0.0.0" or not 0 < (port := int(found[2] or PORT)) < 2**16:
        raise InputError(f"--address: expected the HOST[:PORT] that sites dial, not {address!r}.")
    return found[1], port


def _local_sites(files: list[str], given: dict[str, Any]) -> dict[str, Path]:
    """Return the data of each site on this machine. In the settings, ``data.path`` gives way."""
    named = DataSettings.model_validate({"path": files or given.get("data.path")})
    if named.is_deployed():
        return {}
    paths = expand([str(Path(p).expanduser()) for p in as_tuple(named.path)], "data.path")
    kinds = {
        DataSettings(path=str(p), graph=not npz_table_settings(str(p))).suffix() for p in paths
    }
    arrays = kinds & {".mat", ".npz"}
    if arrays and len(kinds) > 1:
        raise InputError(f"The sites' files are of different kinds: {some(sorted(kinds))}.")
    given["data.path"] = f"{AT_SITES}*{''.join(arrays)}"
    for path in paths:
        given |= npz_table_settings(str(path)) | given
    if not paths:
        return {}
    is_file = dict(zip(relative_names(paths), map(Path.is_file, paths), strict=True))
    return {name: path.absolute() for name, path in zip(site_names(is_file), paths, strict=True)}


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

        own = {"data.path": [str(path) for path in paths], "sites.names": None}
        own["privacy.total-epsilon"] = None
        simulate(parse(gather(config.flat(), own, "device=cpu")))


def _servers_files(settings: dict[str, Any]) -> dict[str, str]:
    """Take them out of the settings, as their paths differ in a container."""
    files = {}
    for key in _SERVERS_FILES:
        if not (path := settings.get(key)) or (key == "model.weights" and not os.path.isabs(path)):  # noqa: PTH117
            continue
        if not isinstance(path, str) or not os.path.exists(path):  # noqa: PTH110
            raise InputError(f"{key}: a deployment needs one file or folder here, not {path}.")
        files[key] = settings.pop(key)
    return files


def _write(folder: Path, manifest: Manifest) -> None:
    manifest.write(folder)
    (folder / "docker-compose.yml").write_text(compose_file(manifest), "utf-8")
    write_image(folder / "image")


def _hand_over(folder: Path) -> None:
    """Make runs/, and give root's files to the user that containers run as."""
    (folder / "runs").mkdir()
    for path in [folder, *folder.rglob("*")] if hasattr(os, "chown") and not os.getuid() else ():
        with suppress(OSError):
            os.chown(path, *container_user())
