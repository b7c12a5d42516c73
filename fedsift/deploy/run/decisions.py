"""``data.decisions`` in a deployment, where each site has decisions of its own, or none yet."""

import glob
from dataclasses import dataclass
from pathlib import Path

from fedsift.client.dataset import DataContext
from fedsift.config.schema import Config
from fedsift.core.errors import InputError, some
from fedsift.core.federation import Federation
from fedsift.core.notes import add_note, discard_notes
from fedsift.core.task import task
from fedsift.data.decisions.applying import read_audits
from fedsift.data.decisions.audit_cells import AUDIT_FILE, saved_copies
from fedsift.data.decisions.decision_cells import is_decided
from fedsift.server.agreement import ask_all
from fedsift.store.claim import joined_id

_NOT_CHECKED = (
    "Under privacy.epsilon, the server is not told whether a site has found decisions at {path}. "
    "A site without any goes on, and its own log says so."
)


# At a site


def decisions_path(named: Path, runs: Path, run_id: str) -> Path:
    """Return where a site reads the decisions for a run.

    The folder ``runs`` stands for the latest earlier run that has an audit. A run's name stands for
    the latest such run of that name, which a later one may have set aside as ``NAME~ID``. So the
    path means the same after this run has taken the name. Any other path stands for itself.

    Args:
        named: ``data.decisions``, within the site's folder.
        runs: The site's folder of runs.
        run_id: The id of the run that is to read them.
    """
    holds_this_run = joined_id(named) == run_id
    if named == runs:
        candidates = list(runs.glob("*"))
    elif named.parent == runs and (holds_this_run or not saved_copies(named / AUDIT_FILE)):
        candidates = [named, *runs.glob(f"{glob.escape(named.name)}~*")]
    else:
        return named

    joined = [folder for folder in candidates if (folder / "start.json").exists()]
    latest = None
    for folder in sorted(joined, key=lambda folder: (folder / "start.json").stat().st_mtime_ns):
        if joined_id(folder) == run_id:
            break
        if saved_copies(folder / AUDIT_FILE):
            latest = folder
    if latest:
        return latest
    # This run's own audit must not pass for an earlier one. No audit is ever directly in `runs`.
    return runs if holds_this_run else named


@dataclass(frozen=True)
class FoundDecisions:
    """Whether it has an audit at data.decisions, and whether that holds a decision."""

    has_audit: bool
    has_decisions: bool


@task
def find_decisions(context: DataContext, request: None) -> FoundDecisions:
    """Look for the site's decisions, without applying them."""
    with discard_notes():  # they are made again when the decisions are applied
        audits = read_audits(context.dataset.config.data)
    files = [saved.cells for copies in audits for saved in copies if "decision" in saved.cells]
    has_decisions = any(is_decided(cells, classes=()).any() for cells in files)
    return FoundDecisions(bool(audits), has_decisions)


# At the server


def check_decisions(federation: Federation, config: Config) -> None:
    """Note the sites that bring no decisions to a run with ``data.decisions``.

    Raises:
        InputError: No site has an audit there, as when the path is mistyped.
    """
    path = config.data.decisions
    if not path:
        return
    if config.privacy.epsilon:
        add_note(_NOT_CHECKED.format(path=path))
        return

    found = ask_all(federation, find_decisions, None)
    if not any(site.has_audit for site in found.values()):
        raise InputError(
            f"data.decisions: no site has an audit at {path}. Name an earlier run, as in "
            "sites:runs/main, or give sites:runs for each site's latest."
        )
    without_decisions = [name for name, site in found.items() if not site.has_decisions]
    if len(without_decisions) == len(found):
        add_note(f"No site has a decision at {path}, so all train on their labels as given.")
    elif without_decisions:
        add_note(
            f"{path} holds no decision at {some(without_decisions)}, where the labels are used as "
            "given."
        )
