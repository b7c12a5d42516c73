"""Add each site's noise to its labels, by a built-in function or a user's, and check the result."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsift.config import user_code
from fedsift.config.schema import Config
from fedsift.core.arrays import Indices
from fedsift.core.clean_rows import CleanRows, NoiseFunction
from fedsift.core.errors import InputError
from fedsift.core.evidence import NO_LABEL, Evidence, from_labels, is_informative, single_labels
from fedsift.core.seeds import generator, seeded_globals
from fedsift.data.array_types import Features
from fedsift.sim.noise import built_in_noise
from fedsift.sim.noise_plan import plan_noise

RowSelection = tuple[Features, Indices]
"""Encoded rows, and the places of some of them."""


class SiteNoise:
    """The label noise of all sites.

    Args:
        config: The run's settings.
        sites: The names of the sites that hold rows.
        classes: The names of the C classes.

    Raises:
        InputError: The ``noise.*`` keys do not fit the sites or the classes, or name code that
            cannot be loaded.
    """

    def __init__(self, config: Config, sites: list[str], classes: list[str]) -> None:
        self._seed = config.data_seed
        self._classes = classes
        self._plan = plan_noise(config, sites)
        self._key = "noise.kinds" if config.noise.kinds else "noise.kind"
        self._functions: dict[str, NoiseFunction] = {}
        for kind in config.noise.kinds_in_use():
            if user_code.is_reference(kind):
                self._functions[kind] = _user_noise(self._key, kind)
            else:
                self._functions[kind] = built_in_noise(kind, config.noise, classes)

    def add(
        self, site: str, evidence: Evidence, features: list[RowSelection], purpose: str = "noise"
    ) -> Evidence:
        """Return the n × C evidence of some of a site's rows, with the site's noise added.

        Args:
            site: The site's name.
            evidence: n × C, without noise.
            features: The same n rows, in parts. They are read only if the noise asks for them.
            purpose: Keys the draws, together with the seed and the site's name.
        """
        kind, rate = self._plan[site]
        if rate == 0 or not is_informative(evidence).any():
            return evidence

        def read_features() -> NDArray[Any]:
            return np.concatenate([np.asarray(rows[places]) for rows, places in features])

        # The function gets copies, so that it may write to them.
        rows = CleanRows(evidence.copy(), [*self._classes], rate, site, self._seed, read_features)
        result = self._functions[kind](rows, generator(self._seed, purpose, site))
        return _checked_evidence(result, evidence, f"{self._key}: {kind}")


def _user_noise(key: str, name: str) -> NoiseFunction:
    """Load a user's kind of noise. It will run with the global generators seeded."""
    function: Callable[..., ArrayLike] = user_code.resolve(key, name)
    if not callable(function):
        raise InputError(f"{key}: {name} is no function of (rows, rng).")

    def seeded_function(rows: CleanRows, rng: np.random.Generator) -> ArrayLike:
        (child,) = rng.spawn(1)  # which takes no draw from the function's own generator
        try:
            with seeded_globals(int(child.integers(2**63))):
                return function(rows, rng)
        except Exception as error:
            cause = user_code.traceback_of(error) or str(error)
            raise InputError(f"{key}: {name}(rows, rng) failed at {rows.site}: {cause}") from error

    return seeded_function


def _checked_evidence(result: ArrayLike, clean: Evidence, source: str) -> Evidence:
    """Turn what a kind of noise has returned into evidence, or refuse it.

    A row without a label stays so, as it may be a graph's test node. Class numbers replace only
    single labels, since the function saw ``NO_LABEL`` for a candidate set.

    Args:
        result: n class numbers, or n × C evidence.
        clean: The n × C evidence without noise.
        source: Names the function in messages.
    """
    row_count, class_count = clean.shape
    expected = f"{row_count} class numbers, or {row_count} × {class_count} booleans"
    try:
        array = np.asarray(result)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{source} must return {expected}: {error}") from None

    if array.shape == (row_count,) and array.dtype.kind in "iu":
        may_change = single_labels(clean) != NO_LABEL
        invalid = array[may_change & ((array < NO_LABEL) | (array >= class_count))]
        if len(invalid):
            raise InputError(
                f"{source} returned the class {invalid[0]}. Classes go from 0 to "
                f"{class_count - 1}, and {NO_LABEL} is no label."
            )
        evidence = from_labels(array, class_count)
    elif array.shape == clean.shape and array.dtype == bool:
        may_change = is_informative(clean)
        if not array[may_change].any(1).all():
            raise InputError(
                f"{source} returned a row without any True. A row without a label is all True."
            )
        evidence = array
    else:
        returned = "None" if result is None else f"{array.dtype} of shape {array.shape}"
        raise InputError(f"{source} must return {expected}, not {returned}.")
    return np.where(may_change[:, None], evidence, clean)
