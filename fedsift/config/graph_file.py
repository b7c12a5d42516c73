"""What an .npz file holds, as far as its arrays' names show."""

import glob
import os
import zipfile

ADJACENCY = ("adj_matrix", "adj", "adjacency", "A")
EDGES = ("edge_index", "edges", "edge_list")
LABELS = ("labels", "label", "node_labels", "node_label", "y")


def table_keys(pattern: str) -> dict[str, object]:
    """Return the keys that read it as a table, if a path or a glob leads to one without edges."""
    if not (path := os.path.expanduser(pattern)).lower().endswith(".npz"):  # noqa: PTH111
        return {}
    try:
        with zipfile.ZipFile(next(glob.iglob(path), path)) as archive:  # noqa: PTH207
            names = {name.casefold().removesuffix(".npy") for name in archive.namelist()}
    except (OSError, zipfile.BadZipFile):  # its reader will say what is wrong
        return {}
    endings = ("", ".indptr", "_indptr")
    if names & {name.casefold() + end for name in ADJACENCY + EDGES for end in endings}:
        return {}
    label = next((name for name in LABELS if name in names), None)
    return {"data.graph": False, "data.label": label} if label else {"data.graph": False}
