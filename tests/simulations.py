"""Build a simulation's sites without training on them."""

import numpy as np

from fedsift.config.parse import parse
from fedsift.data.readers.python_objects import Inputs
from fedsift.sim.simulation import simulate


def simulated(settings):
    inputs = Inputs()
    return simulate(parse(inputs.taken_from(settings)), inputs.frames)


def encoded_rows(**keys):
    settings = {f"data.{key}": str(value) for key, value in keys.items()}
    simulation = simulate(parse(settings | {"sites.count": 2, "data.test-fraction": 0}))
    return np.concatenate([site.features for site in simulation.sites.values()])
