"""Random generators keyed by what they are for, so that no draw depends on another."""

import hashlib

import numpy as np


def generator(seed: int, purpose: str, site: str = "", round: int = 0) -> np.random.Generator:
    """Return the generator for one purpose, at one site, in one round."""
    key = hashlib.sha256(f"{seed}\0{purpose}\0{round}\0{site}".encode()).digest()
    return np.random.default_rng(int.from_bytes(key))
