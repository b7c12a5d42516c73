"""docs/messages.md against the real messages."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.io import savemat

from fedsift.config.registry import STRATEGIES, TRAINERS
from fedsift.methods.withholding import common_moves, is_common

PAGE = Path(__file__).parents[2] / "docs/messages.md"
SHORT = "rounds=3 model.hidden=8 audit.judge=model data.label=label"


def listed():
    """Return, for each thing in the page's first column, its messages and the names in them."""
    found = {}
    for line in PAGE.read_text().partition("## Rare classes")[0].splitlines():
        if line.startswith("| ") and "`" in line:
            things, tasks, content = line.strip("| ").split(" | ")
            names = re.findall(r"`(\w+)`", content)
            pairs = {
                (task, name) for task in re.findall(r"`(\w+)`", tasks) for name in ["", *names]
            }
            for thing in things.split(", "):
                found.setdefault(thing, set()).update(pairs - {("correct", "noise")})
    return found


def sent(heard):
    return {
        (order.request.task, name.partition(".")[0])
        for order, reply in heard
        for name in ["", *reply.sums, *(name for told in reply.figures.values() for name in told)]
    }


def test_the_page_lists_all_that_each_method_sends_and_nothing_else(
    flower_apps, clinics, stripes, graph, planted, tmp_path
):
    arrays = planted()
    arrays["edges"] = arrays["edges"][(arrays["edges"] >= 9).all(1)]
    np.savez(npz := tmp_path / "site.npz", **arrays)
    savemat(
        mat := tmp_path / "site.mat",
        {"data": np.eye(9), "partial_target": np.eye(3)[:, [0, 1, 2] * 3]},
    )
    private = f"privacy.epsilon=1 privacy.public={clinics['north']}"
    sets = "trainer.name=dpcls noise.kind=candidates noise.rate=0.2"
    others = set(STRATEGIES.built_in) - {"fedcova", "sift", "ridge", "solo", "clean", "pooled"}
    losses = ("gce", "sce", "mixup", "coteaching", "labelprop", "pta")
    runs = [  # what the page calls it, its sites, and its settings
        *(([n, "tables", "networks"], clinics, f"{SHORT} strategy.name={n}") for n in others),
        (
            ["sift", "the kernel judge", "tables", "networks"],
            clinics,
            f"{SHORT} strategy.name=sift",
        ),
        *(
            (["tables", "networks"], clinics, f"{SHORT} strategy.name=fedavg trainer.name={n}")
            for n in losses
        ),
        (
            ["fedcova", "the kernel judge", "tables", "networks"],
            clinics,
            f"{SHORT} audit.judge=kernel",
        ),
        (["ridge", "dpcls", "tables"], clinics, f"{SHORT} {sets}"),
        (
            ["ridge", "matrices"],
            {"a": mat},
            "data.path=sites:*.mat trainer.name=dpcls model.hidden=8",
        ),
        (["images", "networks"], {"a": stripes}, "trainer.name=clex rounds=1 audit.judge=model"),
        (
            ["graphs", "matrices", "networks"],
            {"a": npz},
            "data.path=sites:*.npz trainer.name=labelprop strategy.name=fedavg rounds=1 "
            "data.labels-per-class=0",
        ),
        (
            ["graphs", "honoured edges", "networks"],
            {},
            "trainer.name=pta sites.crossing=honour rounds=1",
        ),
        ([], {}, "strategy.name=solo rounds=1 data.limit=99"),
        (["privacy"], clinics, f"{SHORT} {private} strategy.name=fedavg"),
        (["privacy", "private fedcova"], clinics, f"{SHORT} {private}"),
    ]
    graph_baselines = {"mlp", "sgc", "appnp", "dagnn"}  # which differ from pta only in their loss
    assert set(TRAINERS.built_in) == {*losses, *graph_baselines, "ce", "cova", "dpcls", "clex"}

    page, seen = listed(), {}
    for things, sites, settings in runs:
        things = things if "privacy" in things else [*things, "every run"]
        more = {"fedned": ["strategy.uncertainty=1"], "fedcorr": ["rounds=4"]}.get(things[0], [])
        running = flower_apps(sites)
        running.run(*[graph] * ("honoured edges" in things), *settings.split(), *more)
        allowed = set().union(*(page.get(thing, ()) for thing in things))
        assert sent(running.heard) - allowed == set(), settings
        for thing in things:
            seen.setdefault(thing, set()).update(sent(running.heard))
    assert {
        thing: names - seen[thing] for thing, names in page.items() if names - seen[thing]
    } == {}


def test_faint_rows_do_not_hide_a_strong_one():
    weights = torch.tensor([[1, 0.5, 1]] * 2 + [[1e-3, 0.5, 1]] + [[1e-3, 0, 0]] * 99)
    assert is_common(weights, 3).tolist() == [False, True, True]


def test_a_lone_move_cannot_be_worked_out_from_the_common_ones():
    given, probable = (torch.eye(4)[c] for c in ([0, 0, 0, 1, 0, 3], [1, 1, 1, 0, 2, 1]))
    moves = common_moves(given, probable, 3)
    assert moves[:4].equal((probable - given)[:4])
    assert not moves[4:].any()


@pytest.mark.parametrize("strategy", ["sift", "fedcova", "rofl", "fednoro"])
def test_nothing_is_sent_for_a_class_of_two_rows(flower_apps, blobs, saved, strategy):
    table = blobs(list("ab") * 12 + list("cc"))
    sites = {name: saved(table, f"{name}.csv")["data.path"] for name in "pqrs"}
    running = flower_apps(sites)
    settings = f"{SHORT} strategy.name={strategy} audit.judge=kernel data.test-fraction=0"
    result = running.run(*settings.split(), "rounds=2")

    by_class = []
    for _, reply in running.heard:
        names = ("moments.counts", "moments.triangles", "centroids", "likeness", "counts")
        by_class += [reply.sums[name] for name in names if name in reply.sums]
        by_class += [reply.sums["moments"].T] if "moments" in reply.sums else []
        by_class += [torch.tensor(f["losses"]) for f in reply.figures.values() if "losses" in f]
    assert len(by_class) > 8
    assert {(bool(sums[0].any()), bool(sums[2].any())) for sums in by_class} == {(True, False)}
    assert [site["relabel"] for site in result["sites"]] == [0] * 4
    assert ("Never predicted" in " ".join(result["notes"])) == (strategy == "fedcova")
