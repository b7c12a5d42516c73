"""What a cluster's node reads by itself. test_on_cluster.py has real nodes."""

from dataclasses import fields, replace
from types import SimpleNamespace

import numpy as np
import pytest
import ray

from fedsift.config.parse import parse
from fedsift.core.decisions import Decisions
from fedsift.core.errors import InputError
from fedsift.core.site import Groups
from fedsift.data.digests import whole_digests
from fedsift.data.readers.python_objects import Inputs
from fedsift.data.site_data import SiteData
from fedsift.engines import node_rows
from fedsift.sim.dataset import rebuilt_sites
from fedsift.sim.simulation import simulate


def simulated(settings):
    inputs = Inputs()
    return simulate(parse(inputs.taken_from(settings)), inputs.frames)


@pytest.fixture
def kinds(graph, habitual, saved, stripes, clinics):
    table = {key: str(value) for key, value in saved(habitual).items()}
    return {
        "built-in": {"noise.kind": "instance", "sites.partition": "dirichlet"},
        "clean": {"strategy.name": "clean", "data.limit": 300},
        "pooled": {"strategy.name": "pooled", "data.long-tail": 5},
        "table": table | {"data.site": "site", "data.true-label": "truth", "audit.all-rows": True},
        "files": {"data.path": list(clinics.values()), "data.label": "label"},
        "images": {"data.path": str(stripes), "sites.count": 2},
        "graph": graph | {"trainer.name": "pta", "sites.crossing": "honour", "noise.edges": 0.2},
    }


@pytest.mark.slow
def test_a_node_builds_the_drivers_sites_from_any_kind_of_file(kinds):
    for kind, settings in kinds.items():
        driver = simulated(settings)
        sites = rebuilt_sites(parse(driver.config.flat()), driver.spec)
        assert whole_digests(sites) == whole_digests(driver.sites, driver.digests), kind


def test_the_digest_covers_every_field_of_a_site(kinds):
    site, node = (next(iter(simulated(kinds[kind]).sites.values())) for kind in ("table", "graph"))
    many = np.array(["a"] * 5000, object)  # of which NumPy would print only the ends
    site = replace(site, graph=node.graph, stopping=node.stopping, ids=many, files=many)
    other = np.where(np.arange(5000) == 2500, "b", many)
    changes = {
        "name": "other",
        "features": site.features.reshape(-1, 1),
        "evidence": ~site.evidence,
        "rows": site.rows + 1,
        "files": other,
        "graph": replace(node.graph, outer=2 * node.graph.outer),
        "stopping": ~node.stopping,
        "decisions": Decisions.none(site.evidence),
        "held": site.held + 1,
        "sheet": replace(site.sheet, packed=site.sheet.packed[::-1]),
        "ids": other,
        "site_in_id": True,
        "groups": Groups(np.zeros(len(site.rows), np.int64), copies=False),
    }
    assert list(changes) == [field.name for field in fields(SiteData)]
    for name, value in changes.items():
        assert whole_digests({"": replace(site, **{name: value})}) != whole_digests({"": site}), (
            name
        )


def test_a_node_downloads_nothing(no_downloads, tmp_path):
    config = parse({"data.name": "mnist", "data.path": str(tmp_path), "data.download": True})
    with pytest.raises(InputError, match="the files of mnist are not in"):
        rebuilt_sites(config, simulated({}).spec)


def test_small_rows_frames_and_a_frozen_encoders_vectors_are_sent(monkeypatch, habitual):
    def reads(simulation):
        return bool(node_rows.RowSupply(simulation, None, True).for_node("other").reading)

    monkeypatch.setattr(ray, "put", id)
    monkeypatch.setattr(node_rows, "this_node", lambda: "driver")
    monkeypatch.setattr(node_rows, "on_node", lambda *_, **__: SimpleNamespace(remote=lambda *_: 1))
    digits = simulated({})
    assert not reads(digits)
    monkeypatch.setattr(node_rows, "LARGE_BYTES", 0)
    assert reads(digits)
    assert not node_rows.RowSupply(digits, None, True).for_node("driver").reading
    assert not reads(simulated({"data.path": habitual, "data.label": "label"}))
    assert not reads(replace(digits, config=parse({"model.backbone": "resnet18"})))


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (ray.exceptions.GetTimeoutError(), "Reading took over sites.timeout=5 seconds."),
        (ray.exceptions.WorkerCrashedError(), "ended with WorkerCrashedError."),
        (ray.exceptions.RayTaskError("_read", "", MemoryError()), "MemoryError()"),
    ],
)
def test_a_node_that_fails_to_read_is_sent_the_rows(monkeypatch, error, reason):
    def get(reference, timeout=None):
        if reference == "reading":
            raise error
        return reference

    monkeypatch.setattr(ray, "get", get)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr(node_rows, "this_node", lambda: "other")
    sites, warning = node_rows.NodeRows("shipped", "reading", 5).get()
    assert (sites, warning[-len(reason) :]) == ("shipped", reason)
