"""What a deployed site gives away to a server that asks again, or asks amiss."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from fedsift import InputError, RunError
from fedsift.auditing.tasks import audit
from fedsift.client.node import Node
from fedsift.core.errors import Refusal
from fedsift.methods.ridge import RidgeSolver
from fedsift.privacy.masks import UNMASK, MaskSpec
from fedsift.runtime import federation
from fedsift.store.run_folder import RunFolder
from fedsift.store.site_ledger import SiteLedger
from fedsift.strategies import private_sift
from fedsift.strategies.private_sift import Fit, Scale

MASKED = {"data.label": "label", "rounds": 3, "model.hidden": 8, "strategy.name": "fedavg"}
MASKED |= {"audit.judge": "model", "privacy.level": "masked"}


@pytest.fixture
def private(clinics):
    privacy = {"epsilon": 4, "unit": "row", "public": clinics["north"]}
    return {"privacy": privacy, "data.label": "label"}


def spent(deployed, site):
    with closing(sqlite3.connect(deployed.folder / site / "privacy.sqlite")) as database:
        return database.execute("SELECT total(spent) FROM runs").fetchone()[0]


def failures(deployed):
    return [reply.failures for _, reply in deployed.heard if reply.failures]


@pytest.mark.slow
@pytest.mark.parametrize("has_epsilon", [True, False])
def test_a_site_takes_no_bound_from_the_server(flower_apps, clinics, private, has_epsilon):
    deployed = flower_apps(clinics)
    with patch.object(federation, "largest_term", lambda terms: 1e-3):
        deployed.run(private if has_epsilon else MASKED)
    assert not failures(deployed)


@pytest.mark.slow
def test_a_site_books_a_sum_before_it_computes_it(flower_apps, clinics, private):
    deployed, booked = flower_apps(clinics), []

    def crash(node, call):
        booked.append(spent(deployed, *call.sites))
        raise MemoryError

    with patch.object(Node, "serve", crash), pytest.raises(RunError):
        deployed.run(private)
    assert booked == [pytest.approx(0.05)] * 3


@pytest.mark.slow
def test_work_that_no_epsilon_pays_for_fails_in_silence(flower_apps, clinics, private, caplog):
    def last_replies():
        (deployed := flower_apps(clinics)).run(private)
        return [(call.task, reply) for call, reply in deployed.heard[-9:]]

    sound = last_replies()
    with (
        patch.object(
            private_sift.SiteRegression, "blend_with_local", side_effect=ZeroDivisionError
        ),
        patch.object(audit, "make_verdicts", side_effect=ZeroDivisionError),
    ):
        assert last_replies() == sound
    assert {task for task, _ in sound} == {"judge_privately", "audit_privately", "finish"}
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.slow
def test_a_site_that_is_left_without_training_rows_does_not_say_so(flower_apps, clinics, private):
    (deployed := flower_apps(clinics)).run(private, "data.test-fraction=0.9999")
    assert not failures(deployed)


def test_a_server_cannot_have_labels_drawn_by_position(flower_apps, clinics, private):
    with pytest.raises(InputError, match=r"noise\.kind, at deployed sites"):
        flower_apps(clinics).run(private, "noise.kind=symmetric")


def test_a_request_whose_shapes_would_probe_the_number_of_rows_is_refused():
    scale = Scale(np.zeros(2), 1.0, np.full(3, 1 / 3))
    fit = Fit(scale, RidgeSolver(np.eye(3)), np.zeros((3, 3)), 1.0)
    for fields in ({"mean": np.zeros((40, 2))}, {"shares": np.full(3, np.inf)}, {"length": 0}):
        with pytest.raises(ValueError, match="not a possible one"):
            replace(scale, **fields)
    with pytest.raises(ValueError, match="shapes"):
        replace(fit, weights=np.zeros((40, 3, 3)))


def opened_totals(deployed):
    """Return the task, round and sites of each total that the server could open."""
    totals, answers = [], {}
    for call, reply in deployed.heard:
        if not (call.masks and reply.values):
            continue
        spec = MaskSpec.model_validate_json(call.masks)
        task, sites = answers.setdefault(spec.nonce, (call.task, []))
        if call.task == UNMASK or spec.needs_all:
            sites += reply.values
            if len(sites) == spec.least:
                members = call.fields["answered"] if call.task == UNMASK else spec.keys
                totals.append((task, call.round, tuple(sorted(members))))
    return totals


def killed_before_checkpoint_two(deployed, *settings):
    write = RunFolder.write_checkpoint

    def dying(folder, content):
        if json.loads(content["metrics"].splitlines()[-1])["round"] == 2:
            raise KeyboardInterrupt
        write(folder, content)

    with patch.object(RunFolder, "write_checkpoint", dying), pytest.raises(KeyboardInterrupt):
        deployed.run(MASKED, *settings)


def without(site):
    return lambda call, node: node["site"] == site and call.round > 1 and "it is down"


def training_totals(deployed):
    return [
        (round, len(sites)) for task, round, sites in opened_totals(deployed) if task == "train"
    ]


@pytest.mark.slow
def test_a_run_that_resumes_without_a_site_does_not_get_that_sum_again(flower_apps, clinics):
    """Nor in a later round, in which the model would still be the same."""
    killed_before_checkpoint_two(deployed := flower_apps(clinics), "rounds=6")
    deployed.meddle = without("west")
    with pytest.raises(RunError, match="only among north, south, west"):
        deployed.run("resume=true")
    assert training_totals(deployed) == [(1, 3), (2, 3)]
    deployed.meddle = lambda call, node: None
    assert deployed.run("resume=true")["rounds"] == 6


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedcova", "sift", "fedgr"])
def test_sampled_sites_are_never_asked_one_question_in_two_sets(flower_apps, clinics, strategy):
    settings = {"strategy.name": strategy, "sites.fraction": 0.67, "rounds": 8}
    (deployed := flower_apps(clinics)).run(MASKED, settings, "audit.judge=kernel")
    assert not failures(deployed)


@pytest.mark.slow
def test_a_site_that_is_back_stays_out_of_the_sum_that_it_missed(flower_apps, clinics):
    deployed = flower_apps(clinics)
    deployed.meddle = without("west")
    killed_before_checkpoint_two(deployed)
    deployed.meddle = lambda call, node: None
    deployed.run("resume=true")
    assert training_totals(deployed) == [(1, 3), (2, 2), (2, 2), (3, 3)]


def test_two_sums_of_one_question_that_are_both_under_way_open_only_alike(tmp_path):
    ledger, sites = SiteLedger(tmp_path / "privacy.sqlite"), ["a", "b", "c"]
    for masks in (b"first", b"second"):
        ledger.use_masks(masks)
        assert ledger.note_question(masks, b"question", sites) == sites
    ledger.reveal_masks(b"first", sites)
    with pytest.raises(Refusal, match="answered this before"):
        ledger.reveal_masks(b"second", ["a", "b"])
    ledger.reveal_masks(b"second", sites)
