"""Row-level differential privacy."""

import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import Message

import fedsift
from fedsift import InputError, RunError
from fedsift.auditing.tasks.audit import audit as audit_task
from fedsift.core.errors import Refusal
from fedsift.core.site import Site
from fedsift.messages import Reply
from fedsift.privacy import gaussian as privacy
from fedsift.privacy import row_level as row_privacy
from fedsift.privacy.differential import PrivateFederation
from fedsift.strategies.private_sift import PrivateSift, Scale

RELEASES = [task for task in PrivateSift.tasks if task.arrays]


@pytest.fixture
def private(clinics):
    return {
        "privacy": {"epsilon": 4, "unit": "row", "public": clinics["north"]},
        "data.label": "label",
    }


@pytest.mark.parametrize("task", RELEASES, ids=lambda task: task.name)
def test_no_row_moves_a_field_by_more_than_one(task):
    """Also a wild row, one of a class of its own, and against any request."""
    rng, longest = np.random.default_rng(0), {}
    rows, evidence = (
        rng.normal(size=(30, 4)).astype(np.float32),
        np.eye(3, dtype=bool)[np.arange(30) % 2],
    )
    rows[0], rows[1], evidence[2], evidence[3] = 1e30, np.inf, [0, 0, 1], True
    scale = Scale(rng.normal(size=4), 0.1, np.array([0.9, 0.1, 0]))

    def sums(kept):
        site = Site("a", rows[kept], evidence[kept], None, None, 0, 0, None, {})
        with np.errstate(all="ignore"):
            return task.tensors(task.run(SimpleNamespace(site=site), scale))

    for row in range(30):
        for name, without in sums(np.arange(30) != row).items():
            moved = float((sums(slice(None))[name] - without).norm())
            longest[name] = np.maximum(longest.get(name, 0), moved)
    assert longest == pytest.approx(dict.fromkeys(task.arrays, 1))


@pytest.mark.slow
@pytest.mark.parametrize(("quorum", "least"), [(1, 3), (0.5, 2)])
def test_the_noise_of_the_fewest_sites_but_one_meets_epsilon(
    flower_apps, clinics, private, monkeypatch, quorum, least
):
    noises, real = [], privacy.secret_noise
    monkeypatch.setattr(privacy, "secret_noise", torch.ones_like)
    for task in RELEASES:  # so that all that a site sends is its noise
        monkeypatch.setattr(task, "run", lambda *_: 1 / 0)
    add = PrivateFederation.sum

    def listen(federation, task, *rest):
        total = task.tensors((summed := add(federation, task, *rest)).total)
        noises.extend(float(tensor.min()) / 3 for tensor in total.values())
        return replace(summed, total=task.join({n: t + real(t) for n, t in total.items()}, {}))

    monkeypatch.setattr(PrivateFederation, "sum", listen)
    result = flower_apps(clinics).run(private, {"sites.quorum": quorum})
    cost = sum(1 / ((least - 1) * deviation**2) for deviation in noises)
    assert privacy.epsilon_of(cost, 1e-5) == pytest.approx(4, rel=1e-4)
    assert result["privacy"].pop("unit") == "row"
    told = {"epsilon": 4, "delta": 1e-5, "noise_multiplier": 1 / math.sqrt(cost)}
    assert result["privacy"] == pytest.approx(told, 1e-4)


@pytest.mark.slow
def test_it_audits_and_learns_at_two_sites_and_never_repeats(audit, blobs, saved):
    table = blobs(list("abcdef") * 150).assign(site=np.repeat(["p", "q"], 450))
    wrong = np.arange(900) % 5 == 0
    table["truth"] = table["label"]
    table.loc[wrong, "label"] = np.random.default_rng(0).choice(list("abcdef"), wrong.sum())
    public = saved(table[:30])["data.path"]
    settings = {
        "privacy": {"epsilon": 4, "unit": "row", "public": public},
        "data.true-label": "truth",
    }
    first, second = (audit(table, label="label", site="site", **settings) for _ in range(2))
    assert (first["strategy"], first["privacy_level"]) == ("sift", "masked")
    assert min(first["accuracy"], first["audit"]["auroc"]) > 0.95
    assert first["labels"]["wrong_after"] < 0.1
    assert first["model_sha256"] != second["model_sha256"]
    assert (
        "each row has differential privacy" in Path(first["out"], "sites/p/audit.html").read_text()
    )
    assert (fedsift.load(first["out"]).predict(table)["predicted"] == table["truth"]).mean() > 0.95


@pytest.mark.slow
def test_sites_send_nothing_but_masked_sums_and_spend_the_budget_once(
    flower_apps, clinics, private
):
    (deployed := flower_apps(clinics)).run(private)
    assert not [own for _, reply in deployed.heard for own in reply.values.values() if own]
    summed = {call.task for call, reply in deployed.heard if reply.tensors and call.masks}
    assert summed == {call.task for call, reply in deployed.heard if reply.tensors}
    assert summed == {task.name for task in RELEASES}

    call = next(c for c, _ in deployed.heard if c.task == "private_means" and "north" in c.sites)
    again = replace(call, masks=call.masks.replace('"nonce":"', '"nonce":"new'))
    deployed.restart_nodes()
    for asked, cause in [
        (again, "has spent"),
        (replace(call, masks="", task="site_stats"), "site_stats"),
    ]:
        answer = deployed.send(deployed.nodes[0], Message(asked.to_record(), 2, "query"))()
        assert cause in Reply.from_record(answer.content).failures["north"]


@pytest.mark.slow
def test_a_run_that_dies_after_its_sums_resumes_without_asking_again(flower_apps, clinics, private):
    deployed = flower_apps(clinics)
    deployed.meddle = lambda call, node: call.task == "audit_privately" and "gone"
    with pytest.raises(RunError):
        deployed.run(private)
    deployed.meddle, deployed.heard = lambda call, node: None, []
    assert deployed.run("resume=true")["privacy"]["epsilon"] == pytest.approx(4)
    assert not [reply for _, reply in deployed.heard if reply.tensors]


def test_the_accountant_allows_no_sum_past_the_budget_and_no_task_without_one(run, monkeypatch):
    with pytest.raises(Refusal, match="audit"):
        row_privacy.budgets_of(audit_task)
    monkeypatch.setattr(PrivateSift, "round", lambda self, state, _: self.init(state.weights))
    with pytest.raises(RunError, match="more sums than"):
        run("privacy.epsilon=4", "privacy.unit=row")


@pytest.mark.slow
def test_no_row_changes_whether_another_is_held_out(audit, blobs, saved):
    table = pd.concat([blobs(list("ab") * 40), blobs(["a"])[:1].iloc[[0] * 40]], ignore_index=True)
    table["site"] = ["p", "q"] * 60
    public = {"epsilon": 4, "unit": "row", "public": saved(table, "public.csv")["data.path"]}

    def trained(rows):
        out = audit(rows, "audit.all-rows=false", label="label", site="site", privacy=public)["out"]
        return rows.iloc[fedsift.load(out).audits()["row"]].astype(str).sum(axis=1).value_counts()

    whole = trained(table)
    assert 70 < whole.sum() < 110
    for row in (3, 81):
        assert whole.sub(trained(table.drop(index=row)), fill_value=0).abs().sum() <= 1


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("strategy.name=fedavg", "unlike sift"),
        ("trainer.name=gce", "trainer"),
        ("privacy.level=open", "privacy.level=open"),
        ("model.name=mlp", "model.name=linear"),
        ("sites.count=1", "only one site"),
        ("sites.fraction=0.5", "sites.fraction"),
        ("data.limit=99", "data.limit .* change which others train"),
        ("data.long-tail=2", "data.long-tail"),
        ("privacy.least-sites=11", "least-sites=11"),
        ("privacy.total-epsilon=9", "for a deployment"),
        ("privacy.epsilon=", "without privacy.epsilon"),
        ("privacy.unit=site strategy.name=sift", "needs privacy.unit=row"),
    ],
)
def test_what_the_guarantee_would_not_cover_is_refused(run, settings, named):
    with pytest.raises(InputError, match=named):
        run("privacy.epsilon=4", "privacy.unit=row", *settings.split())


@pytest.mark.slow
@pytest.mark.parametrize("labels", [[""], ["new"], ["a"], ["a|b", "", "c"]])
def test_no_odd_site_shows_by_failing(flower_apps, clinics, private, labels):
    odd = pd.read_csv(clinics["north"])[: 12 * len(labels)].assign(label=labels * 12, x0=1e9)
    odd.to_csv(clinics["west"], index=False)
    (deployed := flower_apps(clinics)).run(private)
    assert not [reply.failures for _, reply in deployed.heard if reply.failures]
    assert (deployed.folder / "west/runs/main/audit.csv").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["folder", "bytes", "lists"])
def test_cells_of_any_kind_can_be_split(audit, stripes, blobs, tmp_path, kind):
    paths = sorted(stripes.glob("*/*"))
    table = pd.DataFrame(
        {"image": map(Path.read_bytes, paths), "label": [p.parent.name for p in paths]}
    )
    if kind == "lists":
        table = blobs(list("ab") * 30).assign(tags=[[n, 1] for n in range(60)])
    table.to_parquet(path := tmp_path / "rows.parquet")
    path = stripes if kind == "folder" else path
    settings = {"epsilon": 99, "unit": "row", "public": path}
    assert 35 < np.sum(audit(path, label="label", privacy=settings)["confusion"]) * 5 < 100
