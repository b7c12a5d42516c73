"""List a folder of images as a table, with labels and sites taken from its subfolders."""

import os
import re
import statistics
from pathlib import Path

import pandas as pd

from fedsift.core.errors import InputError
from fedsift.data.images.decoding import SUFFIXES

_Parts = tuple[str, ...]  # of a path, from the listed folder down

_SURROGATE = re.compile("[\ud800-\udfff]")  # what Python makes of a name's bytes that are not UTF-8


def list_images(folder: Path, top: bool = False) -> pd.DataFrame:
    """List the images under a folder, which is laid out as ``[site/]label/image``.

    An image that lies in ``folder`` itself has no label. One that lies deeper than most, inside a
    class's folder, is of that class.

    Args:
        folder: The folder to search, at any depth.
        top: Whether the outermost subfolders are the classes, whatever lies inside them.

    Returns:
        The sorted columns ``image`` (the relative path), ``label`` and ``site``. A label or site
        that the path does not give is empty.
    """
    paths = _find_images(folder)
    for parts in paths:
        name = "/".join(parts)
        if _SURROGATE.search(name):
            raise InputError(f"{folder}: the name {os.fsencode(name)!r} is not UTF-8. Rename it.")
    paths.sort()

    depths = [len(parts) - 1 for parts in paths if len(parts) > 1]
    class_depth = 1 if top or not depths else statistics.mode(depths)
    classes = {parts[-2] for parts in paths if len(parts) - 1 == class_depth}
    rows = []
    for parts in paths:
        parents = parts[:-1]
        if len(parents) > class_depth and (top or parents[class_depth - 1] in classes):
            parents = parents[:class_depth]
        label = parents[-1] if parents else ""
        site = parents[-2] if len(parents) > 1 else ""
        rows.append(("/".join(parts), label, site))
    return pd.DataFrame(rows, columns=["image", "label", "site"], dtype=object)


def _find_images(folder: Path) -> list[_Parts]:
    """Find the image files at any depth. Links are followed, and hidden names are skipped."""
    paths = []
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        current = Path(parent)
        links_back_up = current.resolve() in {above.resolve() for above in current.parents}
        if links_back_up:
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__MACOSX"))]
        parents = current.relative_to(folder).parts
        for name in files:
            if name.lower().endswith(SUFFIXES) and not name.startswith("."):
                paths.append((*parents, name))
    return paths
