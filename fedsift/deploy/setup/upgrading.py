"""``fedsift deploy upgrade``: rewrite a folder for its manifest and the installed fedsift."""

from fedsift.deploy.folder.arguments import AnyPath, absolute
from fedsift.deploy.folder.manifest import FILE_NAME, Manifest
from fedsift.deploy.setup.consortium import Consortium
from fedsift.deploy.setup.generated import update_generated_files
from fedsift.deploy.setup.summary import Summary
from fedsift.deploy.setup.transaction import Transaction, transaction


def upgrade(folder: AnyPath) -> Summary:
    """Rewrite a folder's compose file, image/ and guide, from its deployment.toml.

    A file that may have been edited is first copied into replaced/. At the server, this also
    covers the folders of the operator's own sites, and writes roster.txt from keys/.

    Args:
        folder: The deployment's folder at the server, or a site's folder.
    """
    folder = absolute(folder)
    summary = Summary()
    with transaction(folder) as changes:
        manifest = Manifest.read(folder)
        if manifest.server:
            has_changed = _upgrade_server(changes, Consortium(folder), summary)
        else:
            has_changed = bool(update_generated_files(changes, folder, manifest, summary))
    if has_changed:
        summary.to_do.append(
            "You: restart this machine's services. Under Docker, first run `docker compose down "
            "--remove-orphans`, and then start them with --build."
        )
    else:
        summary.done.append(f"{folder} is up to date.")
    return summary


def _upgrade_server(changes: Transaction, consortium: Consortium, summary: Summary) -> bool:
    """Upgrade the server's folder and its operator's sites. Say whether the former has changed."""
    has_changed = consortium.update_own_files(changes, consortium.manifest, summary)
    if not consortium.keys.exists():  # The keys may be mounted only into the containers.
        return has_changed
    roster = consortium.roster
    for home in consortium.operators_folders(roster).values():
        if (home / FILE_NAME).exists():
            update_generated_files(changes, home, Manifest.read(home), summary)
    consortium.publish(changes, roster, summary)
    return has_changed
