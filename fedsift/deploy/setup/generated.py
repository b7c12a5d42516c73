"""The files that are generated from a folder's manifest: the compose file, image/ and the guide.

Users may edit them. So a hidden record holds the hash of each as fedsift last generated it, which
tells their edits from ours. A file that may hold an edit is copied before it is replaced.
"""

import hashlib
import json
import tempfile
from datetime import datetime
from pathlib import Path

from fedsift.core.errors import some
from fedsift.deploy.docker.compose import compose_file
from fedsift.deploy.docker.image import write_image
from fedsift.deploy.folder.manifest import Manifest
from fedsift.deploy.setup.guide import write_guide
from fedsift.deploy.setup.summary import Summary
from fedsift.deploy.setup.transaction import Transaction, copy_path

COMPOSE_FILE = "docker-compose.yml"
PACKAGE = "image/fedsift"

_RECORD = ".generated.json"


def write_generated_files(target: Path, manifest: Manifest, folder: Path) -> dict[str, str]:
    """Write the generated files and their record into a new folder.

    Args:
        target: Where to write them.
        manifest: What they are generated from.
        folder: The folder from which the manifest's paths start.

    Returns:
        The hash of each, by its path in ``target``. The copy of fedsift counts as one.
    """
    before = set(target.iterdir())
    (target / COMPOSE_FILE).write_text(compose_file(manifest, folder), "utf-8")
    write_image(target / "image")
    write_guide(target, manifest)

    # Users may add files to image/, so each of its entries is tracked by itself.
    paths = [*(set(target.glob("*.*")) - before), *target.glob("image/*")]
    hashes = {path.relative_to(target).as_posix(): _hash_of(path) for path in sorted(paths)}
    (target / _RECORD).write_text(json.dumps(hashes, indent=2), "utf-8")
    return hashes


def update_generated_files(
    changes: Transaction, folder: Path, manifest: Manifest, summary: Summary
) -> list[str]:
    """Bring a folder's generated files in line with a manifest and with the installed fedsift.

    An edited file stays as it is, unless fedsift would now generate something else than it did.

    Returns:
        The paths in the folder that are rewritten.
    """
    recorded = _read_record(folder)
    rewritten = []
    maybe_edited = []
    with tempfile.TemporaryDirectory(prefix="fedsift-") as scratch:
        new_hashes = write_generated_files(Path(scratch), manifest, folder)
        for name, new_hash in new_hashes.items():
            if (folder / name).exists():
                current_hash = _hash_of(folder / name)
                if new_hash in (current_hash, recorded.get(name)):
                    continue
                if current_hash != recorded.get(name):
                    maybe_edited.append(name)
            changes.copy(Path(scratch, name), folder / name)
            rewritten.append(name)
        changes.copy(Path(scratch, _RECORD), folder / _RECORD)

    if rewritten:
        summary.done.append(f"Rewrote {some(rewritten)} in {folder}.")
    if maybe_edited:
        copies = folder / "replaced" / f"{datetime.now():%Y%m%d-%H%M%S-%f}"[:-3]
        draft = changes.draft(copies)
        for name in maybe_edited:
            copy_path(folder / name, draft / name)
        summary.to_do.append(
            f"You: if you had edited {some(maybe_edited)}, make those edits again. "
            f"The earlier versions are in {copies}."
        )
    return rewritten


def _read_record(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / _RECORD).read_bytes()))
    except (OSError, TypeError, ValueError):  # Then every file counts as possibly edited.
        return {}


def _hash_of(path: Path) -> str:
    """Return a hash of a file's content, or of the names and contents of a folder's files."""
    digest = hashlib.sha256()
    for file in sorted([path, *path.rglob("*")]):
        name = file.relative_to(path)
        if file.is_file() and "__pycache__" not in name.parts:
            digest.update(name.as_posix().encode())
            digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()
