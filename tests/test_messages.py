"""The manual's list of what leaves a site, against the task types and the real messages."""

import re

import numpy as np
import pytest
import torch
from scipy.io import savemat

from fedsift.config.registry import STRATEGIES
from fedsift.privacy.withholding import is_common
from fedsift.store.files import write_atomically
from fedsift.strategies.sift import strategy as sift
from scripts import reference

SHORT = "rounds=3 model.hidden=8 audit.judge=model data.label=label"


def listed():
    """Return, for each entry of the table's first column, its tasks and the fields of each."""
    found, text = {}, (reference.DOCS / "privacy.md").read_text("utf-8")
    for line in text.partition("reference.py -->\n")[2].partition("<!--")[0].splitlines()[2:]:
        users, *cells = line[2:].split(" | ")[:4]
        task, *fields = re.findall(r"`(\w+)`", " ".join(cells))
        for user in users.split(", "):
            found.setdefault(user, set()).update((task, name) for name in ["", *fields])
    return found


def sent(heard):
    return {
        (call.task, name.partition(".")[0])
        for call, reply in heard
        for name in ["", *reply.tensors, *(name for own in reply.values.values() for name in own)]
        if call.task not in ("roll_call", "public_key", "unmask") and name != "$check"
    }


def test_the_generated_pages_are_up_to_date():
    for path, text in reference.pages().items():
        assert path.read_text("utf-8") == text, "run scripts/reference.py"


@pytest.mark.slow
def test_the_page_lists_all_that_each_method_sends_and_nothing_else(
    flower_apps, clinics, stripes, graph, planted, tmp_path, monkeypatch
):
    monkeypatch.setattr(sift, "REFIT_TRUST", -1)  # so that sift refits
    monkeypatch.setattr(sift, "MIN_CURVE_GAIN", -np.inf)  # and trains its network
    arrays = planted()
    arrays["edges"] = arrays["edges"][(arrays["edges"] >= 9).all(1)]
    np.savez(npz := tmp_path / "site.npz", **arrays)
    savemat(
        mat := tmp_path / "site.mat",
        {"data": np.eye(9), "partial_target": np.eye(3)[:, [0, 1, 2] * 3]},
    )
    decided = f"{SHORT} strategy.name=sift data.decisions=sites:audit.csv"
    answers = dict.fromkeys(clinics, "0,b,b,\n")
    answers["north"] = "".join(f"{3 * n},a,a,keep\n" for n in range(10, 23))
    private = f"privacy.epsilon=1 privacy.public={clinics['north']}"
    sets = "trainer.name=dpcls noise.kind=candidates noise.rate=0.2"
    others = {*STRATEGIES.built_in, *STRATEGIES.rivals}
    others -= {"fedcova", "sift", "ridge", "solo", "clean", "pooled"}
    honoured = "sites.crossing=honour rounds=1 trainer.name"
    runs = [  # what the page calls it, its sites, and its settings
        *(([name], clinics, f"{SHORT} strategy.name={name}") for name in others),
        (["sift", "the kernel judge"], clinics, f"{SHORT} strategy.name=sift"),
        (["sift", "the kernel judge", "decisions"], clinics, decided),
        (["fedcova", "the kernel judge"], clinics, f"{SHORT} audit.judge=kernel"),
        *(
            (["fedavg"], clinics, f"{SHORT} strategy.name=fedavg trainer.name={name}")
            for name in ("gce", "sce", "mixup", "coteaching", "labelprop", "pta")
        ),
        (["ridge", "dpcls"], clinics, f"{SHORT} {sets}"),
        (["ridge"], {"a": mat}, "data.path=sites:*.mat trainer.name=dpcls model.hidden=8"),
        (["fedavg"], {"a": stripes}, "trainer.name=clex rounds=1 audit.judge=model"),
        (["fedsgd"], {"a": npz}, "data.path=sites:*.npz trainer.name=appnp rounds=1"),
        (["fedsgd", "pta"], {}, f"{honoured}=pta"),
        (["fedavg", "labelprop"], {}, f"{honoured}=labelprop"),
        *(
            ([n], {}, f"strategy.name={n} rounds=1 data.limit=99")
            for n in ("solo", "clean", "pooled")
        ),
        (["private fedavg"], clinics, f"{SHORT} {private} strategy.name=fedavg"),
        (["private fedcova"], clinics, f"{SHORT} {private}"),
        (["private sift"], clinics, f"data.label=label {private} privacy.unit=row"),
    ]
    page, seen = listed(), {}
    for users, sites, settings in runs:
        more = {"fedned": ["strategy.uncertainty=1"], "fedcorr": ["rounds=4"]}.get(users[0], [])
        running = flower_apps(sites)
        for site, lines in answers.items():
            write_atomically(
                running.folder / site / "audit.csv", ["row,given,suggested,decision\n", lines]
            )
        if settings == decided:  # without a sum of curves, the sites are asked for `score`
            running.meddle = lambda call, node: call.task == "score_curves" and "no answer"
        running.run(*[graph] * ("honour" in settings), *settings.split(), *more)
        users = users if "private" in users[0] else [*users, "every run", "the model as judge"]
        allowed = {("join", ""), ("finish", "")}.union(*(page[user] for user in users))
        assert sent(running.heard) - allowed == set(), settings
        for user in users:
            seen.setdefault(user, set()).update(sent(running.heard))
    # Only beside dpcls does a trainer's statistic hold anything.
    unseen = {
        user: {n for n in names - seen[user] if n[1] != "statistics"}
        for user, names in page.items()
    }
    assert {user: names for user, names in unseen.items() if names} == {}
    assert ("train", "statistics") in seen["dpcls"]


def test_faint_rows_do_not_hide_a_strong_one():
    weights = torch.tensor([[1, 0.5, 1]] * 2 + [[1e-3, 0.5, 1]] + [[1e-3, 0, 0]] * 99)
    assert is_common(weights, 3).tolist() == [False, True, True]


NOT_TRAINING = "histograms", "score_curves"  # whose counts are by column, or of test rows


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["sift", "fedcova", "rofl", "fednoro"])
def test_nothing_is_sent_for_a_class_of_two_rows(flower_apps, blobs, saved, strategy):
    table = blobs(list("ab") * 12 + list("cc"))
    sites = {name: saved(table, f"{name}.csv")["data.path"] for name in "pqrs"}
    running = flower_apps(sites)
    settings = f"{SHORT} strategy.name={strategy} audit.judge=kernel data.test-fraction=0"
    result = running.run(*settings.split(), "rounds=2")

    by_class = []
    for reply in (reply for call, reply in running.heard if call.task not in NOT_TRAINING):
        names = ("moments.counts", "moments.triangles", "centroids", "likeness", "counts")
        by_class += [reply.tensors[name] for name in names if name in reply.tensors]
        by_class += [torch.tensor(f["losses"]) for f in reply.values.values() if "losses" in f]
    assert len(by_class) >= 4
    assert {(bool(sums[0].any()), bool(sums[2].any())) for sums in by_class} == {(True, False)}
    assert [site["relabel"] for site in result["sites"]] == [0] * 4
    assert ("Never predicted" in " ".join(result["notes"])) == (strategy == "fedcova")
