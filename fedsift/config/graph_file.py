"""Tell whether an .npz file holds a graph or a table, from the names of its arrays alone."""

import glob
import os
import zipfile

# The names under which an .npz file may hold each of these.
ADJACENCY = ("adj_matrix", "adj", "adjacency", "A")
EDGES = ("edge_index", "edges", "edge_list")
LABELS = ("labels", "label", "node_labels", "node_label", "y")

_SUFFIXES = ("", ".indptr", "_indptr")  # a sparse matrix is stored as several arrays


def npz_table_settings(pattern: str) -> dict[str, object]:
    """Return the settings that read an .npz file as a table, if it has no edges.

    Args:
        pattern: A path, or a glob whose first match is examined.

    Returns:
        ``data.graph=False``, and ``data.label`` if an array has one of the usual names. The result
        is empty for a graph, for any other kind of file, and for a file that cannot be read.
    """
    path = os.path.expanduser(pattern)  # noqa: PTH111
    if not path.lower().endswith(".npz"):
        return {}
    try:
        first_match = next(glob.iglob(path), path)  # noqa: PTH207
        with zipfile.ZipFile(first_match) as archive:
            arrays = {name.casefold().removesuffix(".npy") for name in archive.namelist()}
    except (OSError, zipfile.BadZipFile):  # the file's reader will say what is wrong
        return {}

    graph_arrays = {name.casefold() + suffix for name in ADJACENCY + EDGES for suffix in _SUFFIXES}
    if arrays & graph_arrays:
        return {}
    for name in LABELS:
        if name in arrays:
            return {"data.graph": False, "data.label": name}
    return {"data.graph": False}
