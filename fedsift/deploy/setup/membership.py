"""The two places in which the server lists its members: run.toml, and keys/sites/.

``add`` and ``remove`` both change them.
"""

from pathlib import Path

from fedsift.core.errors import some
from fedsift.deploy.folder.keys import (
    read_key_files,
)
from fedsift.deploy.folder.roster import PublicKey, Roster, key_line
from fedsift.deploy.setup import toml_edits
from fedsift.deploy.setup.consortium import Consortium
from fedsift.deploy.setup.summary import Summary, command_text
from fedsift.deploy.setup.transaction import Transaction
from fedsift.store.files import folder_names, names_in

RESTART_STEP = (
    "You: if this machine's services are up, stop them (under Docker, with `docker compose down "
    "--remove-orphans`). They start as usual with the next run."
)


def set_run_sites(
    changes: Transaction, consortium: Consortium, names: list[str], summary: Summary
) -> None:
    """Write the sites into run.toml, and say what that means for the runs that exist."""
    changes.write(consortium.run_toml, toml_edits.with_site_names(consortium.run_toml, names))
    for run, sites in consortium.unfinished_runs().items():
        if sites != names:
            own_sites = f"sites.names={','.join(sites)}"
            resume = command_text("up", consortium.folder, own_sites, f"--run={run}", "--resume")
            summary.done.append(
                f"The unfinished run {run} keeps its sites. To resume it: {resume}."
            )
    summary.to_do.append(
        f"You: start a run of {some(names)}. If there has been one, give this a new name, with "
        "--run, or FEDSIFT_RUN under Docker."
    )


def register_key(changes: Transaction, consortium: Consortium, name: str, key: PublicKey) -> None:
    """Make a key the only one with which the gate admits a site."""
    emptied_files = revoke_keys(changes, consortium, name)
    if emptied_files:
        path = emptied_files[0]
    else:
        path = unused_path(consortium.keys / "sites", name, ".pub")
    changes.write(path, key_line(name, key))


def revoke_keys(changes: Transaction, consortium: Consortium, name: str) -> list[Path]:
    """Take a site's keys out of the server's keys/sites/. Return the files that had no other."""
    emptied_files = []
    for path, keys in read_key_files(consortium.keys).items():
        if name not in keys:
            continue
        others = Roster({site: key for site, key in keys.items() if site != name})
        if others.keys:
            changes.write(path, others.key_lines())
        else:
            changes.delete(path)
            emptied_files.append(path)
    return emptied_files


def unused_path(parent: Path, name: str, suffix: str) -> Path:
    """Return a safe path for a site's file or folder, which is new even if case is ignored."""
    taken = {entry.casefold() for entry in names_in(parent)}
    stem = folder_names([name])[name]
    candidate = stem
    number = 1
    while f"{candidate}{suffix}".casefold() in taken:
        number += 1
        candidate = f"{stem}~{number}"
    return parent / f"{candidate}{suffix}"
