"""Which settings change a simulation's partition, noise and test rows, and which do not."""

import numpy as np
import pytest

from fedsift.config.parse import parse
from fedsift.config.sources import gather
from fedsift.sim.simulation import simulate

AUDIT_KEYS = {"audit.all-rows": True, "audit.alone": False, "audit.judge": "kernel"}


def experiment(settings):
    simulation = simulate(parse(gather(settings)))
    by_site = {}
    for name, site in simulation.sites.items():
        trained = len(site.rows) - site.held
        arrays = site.rows, site.evidence, site.features
        by_site[name] = [np.asarray(array[:trained]).tobytes() for array in arrays]
    return by_site


@pytest.mark.parametrize("kind", ["symmetric", "flip", "instance", "candidates", "missing"])
def test_the_training_labels_are_the_same(kind):
    settings = {"noise.kind": kind, "noise.rate": 0.4}
    assert experiment(settings | AUDIT_KEYS) == experiment(settings)


def test_a_single_file_is_shared_among_as_many_sites(blobs, saved):
    settings = saved(blobs(list("abc") * 280)) | {"noise.kind": "symmetric"}
    assert experiment(settings | AUDIT_KEYS) == experiment(settings)


def test_the_model_and_its_score_are_the_same_and_held_rows_have_noise_too(run):
    settings = {"rounds": 2, "noise.rate": 0.4}
    plain, audited = run(settings), run(settings, "audit.all-rows=true")
    for key in ("model_sha256", "accuracy"):
        assert audited[key] == plain[key]

    def held_labels(noise):
        sites = simulate(parse(settings | noise | AUDIT_KEYS)).sites.values()
        return np.concatenate([site.evidence[len(site.rows) - site.held :] for site in sites])

    assert (held_labels({}) != held_labels({"noise.kind": "none"})).any(1).mean() > 0.1
