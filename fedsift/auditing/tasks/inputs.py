"""Stage 1 at a site: its rows as vectors, whether they are a table's rows, images or nodes.

These *inputs* are the x of which `stages.features` makes the features φ(x).
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fedsift.auditing.stages.texture import texture_features
from fedsift.core.arrays import Array
from fedsift.core.lazy_rows import HELD_BYTES, LazyRows, as_rows
from fedsift.core.seeds import generator
from fedsift.core.site import Site
from fedsift.data.array_types import Features
from fedsift.data.images.given_tensors import as_images
from fedsift.methods.pta import Diffusion

_CACHE_KEY = "judge's inputs"
_FILE_NAME = "inputs.npy"


def judged_inputs(site: Site) -> Array:
    """Return the site's n × d rows as the kernel judge sees them.

    They are computed once. Those of very many images are then kept on disk, and not in memory.
    """
    if not has_many_images(site):
        return site.cached(_CACHE_KEY, lambda: _compute_inputs(site))
    folder = site.cached(_CACHE_KEY, lambda: _save_inputs(site))
    return np.asarray(np.load(Path(folder.name, _FILE_NAME)))


def as_vectors(features: Features, seed: int) -> Array:
    """Return a table's rows as they are, and images as fixed random features of their patches."""
    if features.ndim == 2:
        return features
    return texture_features(as_rows(as_images(features)), generator(seed, "texture"))


def has_many_images(site: Site) -> bool:
    """Say whether the judge's inputs of all sites might not fit into memory."""
    rows: object = site.features
    return isinstance(rows, LazyRows) and (not rows.random or rows.nbytes > HELD_BYTES)


def _compute_inputs(site: Site) -> Array:
    """Return the vectors. A node's is blended with those of its neighbours at this site."""
    vectors = as_vectors(site.prepared, site.seed)
    if not site.graph:
        return vectors
    diffusion = Diffusion(site.graph.inner).matrix.astype(np.float32)
    return np.asarray(diffusion @ (diffusion @ vectors))


def _save_inputs(site: Site) -> TemporaryDirectory[str]:
    """Write the vectors to a folder, which lasts as long as the site's cache holds it."""
    folder = TemporaryDirectory(prefix="fedsift-")
    np.save(Path(folder.name, _FILE_NAME), _compute_inputs(site))
    return folder
