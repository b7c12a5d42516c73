"""Sites that read their own files, with the apps in this process."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flwr.app import Error, Message
from flwr.common.constant import ErrorCode
from scipy.io import savemat

import fedsift
from fedsift import InputError, RunError
from fedsift.config.parse import parse
from fedsift.core.decisions import DROPPED
from fedsift.messages import Reply
from fedsift.reviewing.review import Review
from fedsift.server import opening
from fedsift.server.defaults import resolve_defaults

SHORT = {"data.label": "label", "rounds": 4, "model.hidden": 16, "audit.judge": "model"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        "audit.judge=kernel audit.all-rows=true",
        "noise.kind=symmetric",
        "data.test=",
        "images",
        "pixels",
    ],
)
def test_a_deployment_gives_its_simulations_model_scores_and_audits(
    run, flower_apps, clinics, stripes, tmp_path, change
):
    settings = [SHORT, *change.split()]
    if change == "data.test=":
        settings = [SHORT, {"data.test": shutil.copy(clinics["north"], tmp_path / "test.txt")}]
    if change in ("images", "pixels"):
        clinics = {"one": stripes.rename(tmp_path / "one"), "two": tmp_path / "two"}
        for image in sorted(clinics["one"].glob("*/*"))[::2]:
            (clinics["two"] / image.parent.name).mkdir(parents=True, exist_ok=True)
            image.rename(clinics["two"] / image.parent.name / image.name)
        settings = [SHORT, "trainer.name=clex", "rounds=2"]
    if change == "pixels":  # as `fedsift audit` has it, and so under fedcova-plus
        settings = ["rounds=4", "strategy.name=auto", "privacy.level=masked", "audit.all-rows=true"]
    deployed = flower_apps(clinics)
    result = deployed.run(*settings)
    simulated = run({"data.path": list(clinics.values())}, *settings)

    for key in ("model_sha256", "confusion", "classes"):
        assert result[key] == simulated[key]
    for key in ("accuracy", "balanced_accuracy", "labels"):
        assert result.get(key) == pytest.approx(simulated.get(key))
    if "labels" in result:  # a deployment has the mean of the sites' AUROCs for rows
        assert result["suspicion"] == pytest.approx(simulated["suspicion"], abs=0.05)
    else:  # or else only the simulation would know the sites' true mixes of classes
        assert result["worst_site_accuracy"] == pytest.approx(simulated["worst_site_accuracy"])
    for name in clinics:
        own = pd.read_csv(deployed.folder / name / "runs/main/audit.csv")
        assert own.equals(
            pd.read_csv(Path(simulated["out"], "sites", name, "audit.csv"))[list(own)]
        )
    assert not [path for path in deployed.out.rglob("*") if path.stem in ("audit", "corrected")]
    name, rows = next(iter(clinics.items()))
    predicted = fedsift.load(deployed.out).predict(rows)
    assert len(predicted) > 20
    assert fedsift.load(deployed.folder / name / "runs/main").predict(rows).equals(predicted)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["npz", "mat", "edges"])
def test_sites_may_hold_graphs_and_matrices_with_classes_of_their_own(
    flower_apps, planted, tmp_path, kind
):
    arrays, sites = planted(), {}
    arrays["features"] += np.eye(90, dtype=np.float32)[arrays["labels"]]
    for name, labels in {"a": arrays["labels"], "b": arrays["labels"].clip(min=1)}.items():
        sites[name] = path = tmp_path / f"{name}.{kind.replace('edges', 'csv')}"
        if kind == "npz":
            np.savez(path, **arrays | {"labels": labels})
        elif kind == "mat":
            savemat(path, {"data": arrays["features"], "partial_target": np.eye(3)[labels].T})
        else:
            pd.DataFrame(arrays["features"][:, :3]).add_prefix("x").assign(y=labels).to_csv(path)
    deployed = flower_apps(sites)
    settings = {"data.path": f"sites:*.{kind}", "trainer.name": "pta"}
    if kind == "edges":
        settings = {"data.label": "y", "data.edges": "sites:edges.csv", "trainer.name": "pta"}
        for name in sites:
            (deployed.folder / name).mkdir()
            np.savetxt(deployed.folder / name / "edges.csv", arrays["edges"], "%d", ",")
    result = deployed.run(settings, "rounds=30", "trainer.learning-rate=0.1")
    assert len(result["classes"]) == 3
    assert [site["counts"][0] > 0 for site in result["sites"]] == [True, False]
    assert result["accuracy"] > 0.7
    at_site, at_server = map(fedsift.load, (deployed.folder / "a/runs/main", deployed.out))
    assert at_site.predict(sites["a"]).equals(at_server.predict(sites["a"]))


@pytest.mark.slow
def test_a_site_that_dies_rejoins_as_a_new_node_with_its_state(flower_apps, clinics, metrics):
    def outcome(dies):
        deployed = flower_apps(clinics)

        def meddle(call, node):
            if (node["site"], call.round, call.task) == ("south", 5, "train"):
                if dies:  # after its work, so that the reply is lost
                    deployed.meddle = lambda *_: None
                    deployed.send(node, deployed.message)
                    deployed.restart_nodes()
                    deployed.rejoin(node)
                return "no answer"
            return None

        deployed.meddle = meddle
        result = deployed.run(SHORT, "rounds=8", "strategy.name=fedcova", "trainer.name=pta")
        return result, deployed

    (result, deployed), (absent, _) = outcome(True), outcome(False)
    assert [line["sites"] for line in metrics(result)] == [3, 3, 3, 3, 2, 3, 3, 3]
    assert result["model_sha256"] == absent["model_sha256"]
    assert (deployed.folder / "south/runs/main/audit.csv").exists()


@pytest.mark.slow
def test_a_site_that_is_restarted_is_asked_again_for_its_audit_but_not_for_arrays(
    flower_apps, clinics, metrics
):
    deployed = flower_apps(clinics)
    interrupted = []

    def restart_south(call, node):
        if node["site"] == "south" and call.task in {"train", "audit"} - set(interrupted):
            interrupted.append(call.task)
            deployed.restart_nodes()
            return Error(ErrorCode.NODE_UNAVAILABLE)
        return None

    deployed.meddle = restart_south
    result = deployed.run(SHORT, "rounds=2")
    assert interrupted == ["train", "audit"]
    assert [line["sites"] for line in metrics(result)] == [2, 3]
    assert (deployed.folder / "south/runs/main/audit.csv").exists()
    assert "'audit'" not in " ".join(result["notes"])


@pytest.mark.slow
def test_a_deployment_resumes_and_refuses_changed_data(flower_apps, clinics):
    straight, deployed = flower_apps(clinics).run(SHORT), flower_apps(clinics)
    deployed.meddle = lambda call, node: call.round > 1 and node["site"] != "north" and "x"
    with pytest.raises(RunError, match="Only 1 of 3 sites answered"):
        deployed.run(SHORT)
    deployed.meddle = lambda call, node: None

    with pytest.raises(InputError, match="rounds was 4 and is now 5"):
        deployed.run("resume=true", "rounds=5")
    text = clinics["west"].read_text()
    clinics["west"].write_text(text.replace("east", "west", 1))
    with pytest.raises(InputError, match=r"west refuses: The data has changed.*west\.csv"):
        deployed.run("resume=true")
    clinics["west"].write_text(text)
    assert deployed.run("resume=true")["model_sha256"] == straight["model_sha256"]


@pytest.mark.slow
def test_a_later_run_of_the_same_name_leaves_the_sites_audits_whole(flower_apps, clinics):
    deployed = flower_apps(clinics)
    deployed.run(SHORT, "rounds=1")
    audit = pd.read_csv(path := deployed.folder / "north/runs/main/audit.csv")
    audit.assign(decision=["c"] + [""] * (len(audit) - 1)).to_csv(path, index=False)
    Review(deployed.folder / "south").decide([0], DROPPED)  # which only the journal then holds
    shutil.rmtree(deployed.out)

    result = deployed.run(SHORT, "rounds=1", "data.decisions=sites:runs/main")

    runs = deployed.folder.glob("south/runs/main*")
    assert [Review(run).figures()["decisions"]["dropped"] for run in runs] == [1, 1]
    # Without these, the report would hold up the reviewed sites as a yardstick for the others.
    assert [site.get("decisions", {}).get("total") for site in result["sites"]] == [1, 1, None]
    assert result["decisions"]["since_run"] == 0

    (earlier,) = deployed.folder.glob("north/runs/main~*/audit.csv")
    assert pd.read_csv(earlier)["decision"][0] == "c"
    assert pd.read_csv(path).set_index("row").loc[audit["row"][0], "given"] == "c"


@pytest.mark.slow
def test_a_site_keeps_its_own_rules_and_its_rows_out_of_its_errors(
    flower_apps, clinics, caplog, monkeypatch
):
    deployed = flower_apps(clinics)
    with pytest.raises(InputError, match="north refuses: its own log"):
        deployed.run(SHORT, "data.label=x0")  # whose "classes" would be each row's value
    assert "does not look like classes" in caplog.text
    first = str(pd.read_csv(clinics["north"])["x0"][0])
    assert first not in json.dumps([vars(reply) for _, reply in deployed.heard])

    deployed.nodes[1]["require.privacy.least-rows"] = "3"
    with pytest.raises(InputError, match=r"south refuses: .* only with privacy\.least-rows=3"):
        deployed.run(SHORT, "privacy.least-rows=1")

    def loosened(*arguments):  # a server that asks with one set of keys and trains with another
        return parse(resolve_defaults(*arguments).flat() | {"privacy.least-rows": 1})

    with monkeypatch.context() as patch:
        patch.setattr(opening, "resolve_defaults", loosened)
        with pytest.raises(InputError, match="south refuses"):
            deployed.run(SHORT)
    deployed.nodes.pop()
    deployed.nodes[1].pop("require.privacy.least-rows")
    with pytest.raises(RunError, match=r"every site to start\. west: it is not connected"):
        deployed.run(SHORT, "sites.timeout=0.01")
    assert not deployed.out.exists()


@pytest.mark.parametrize(
    "setting",
    [
        *(f"strategy.name={name}" for name in ("solo", "clean", "pooled")),
        *("data.limit=9", "data.site=ward", "sites.count=3", "sites.dropout=0.1"),
        *(f"data.decisions={path}" for path in ("/tmp", "sites:../x", "sites:/x", "sites:C:x")),
    ],
)
def test_what_only_a_simulation_can_do_is_refused(flower_apps, clinics, setting):
    with pytest.raises(InputError, match=setting.partition("=")[0]):
        (deployed := flower_apps(clinics)).run(SHORT, setting)
    assert not deployed.heard


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "private"), [("gram", False), ("judge_gram", False), ("audit", True), ("header", True)]
)
def test_a_site_runs_no_task_but_those_of_its_runs_settings(flower_apps, clinics, task, private):
    deployed = flower_apps(clinics)
    deployed.run(
        SHORT, {"privacy.epsilon": 8, "privacy.public": clinics["north"]} if private else {}
    )
    last = next(call for call, _ in reversed(deployed.heard) if call.task.startswith("audit"))
    message = Message(replace(last, task=task).to_record(), 2, "query")
    reply = Reply.from_record(deployed.send(deployed.nodes[-1], message)().content)
    assert (reply.tensors, reply.values) == ({}, {})
    assert f"{task!r}" in reply.failures["west"]
