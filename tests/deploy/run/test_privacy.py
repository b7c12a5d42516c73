"""Masked deployments: their models, their transcripts, and what their sites insist on."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from flwr.app import Message

from benchmarks.attacks import read
from fedsift import InputError, RunError
from fedsift.deploy.folder.keys import SITE_ROSTER, masking_keys, write_rosters, write_site_keys
from fedsift.deploy.setup.creation import create
from fedsift.messages import Reply
from fedsift.privacy.masks import MaskSpec

SHORT = {"data.label": "label", "rounds": 3, "model.hidden": 8, "strategy.name": "fedavg"}
SHORT |= {"audit.judge": "model"}
MASKED = SHORT | {"privacy.level": "masked"}


def requiring(deployed, **required):
    deployed.nodes[0] |= {f"require.privacy.{k.replace('_', '-')}": v for k, v in required.items()}
    return deployed


def messages(folder):
    for path in sorted(Path(folder).glob("*.safetensors")):
        yield path.stem.partition("-")[2], *read(path)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedavg", "sift", "fedcova", "rofl"])
def test_masks_leave_the_model_as_it_is(run, flower_apps, clinics, strategy):
    settings, files = MASKED | {"strategy.name": strategy}, {"data.path": list(clinics.values())}
    results = [
        (deployed := flower_apps(clinics)).run(settings),
        run(files, settings),
        run(files, settings, "privacy.transcript=true"),
        *[run(files, settings, "privacy.level=open")] * (strategy != "fedcova"),
    ]
    assert len({result["model_sha256"] for result in results}) == 1
    kinds = {t.dtype for _, reply in deployed.heard for t in reply.tensors.values()}
    assert kinds == {torch.int64}


@pytest.mark.slow
def test_a_transcript_has_every_message_as_it_travelled(run, flower_apps, clinics):
    deployed = requiring(flower_apps(clinics), transcript=True)
    deployed.run(MASKED, "privacy.transcript=true")
    heard = [pair for pair in deployed.heard if "north" in pair[0].sites]
    folder = deployed.folder / "north/runs/main"
    sent, received = (list(messages(folder / way)) for way in ("sent", "received"))
    assert [task for task, _, _ in sent] == [call.task for call, _ in heard]
    for (call, reply), (_, said, out), (_, asked, arrays) in zip(
        heard, sent, received, strict=True
    ):
        assert (said["values"], said["secrets"]) == (reply.values, reply.secrets)
        assert (asked["fields"], asked["masks"]) == (call.fields, call.masks)
        torch.testing.assert_close((out, arrays), (reply.tensors, call.tensors()), rtol=0, atol=0)
    assert "sent/ and received/" in (folder / "audit.html").read_text()

    simulated = run({"data.path": list(clinics.values())}, MASKED, "privacy.transcript=true")
    tasks = {task for task, _, _ in messages(Path(simulated["out"], "sites/north/sent"))}
    only_deployed = {"header", "columns", "join", "score_curves", "finish"}
    assert tasks == {task for task, _, _ in sent} - only_deployed


@pytest.mark.slow
@pytest.mark.parametrize("step", ["train", "unmask"])
def test_a_masked_round_survives_a_site_that_dies_in_it(flower_apps, clinics, metrics, step):
    def outcome(level):
        deployed = flower_apps(clinics)
        deployed.meddle = lambda c, node: (
            (node["site"], c.round, c.task) == ("west", 2, step) and "x"
        )
        return deployed.run(SHORT, {"privacy.level": level})

    masked = outcome("masked")
    assert [line["sites"] for line in metrics(masked)] == [3, 2 if step == "train" else 3, 3]
    assert masked["model_sha256"] == outcome("open")["model_sha256"]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["krum", "median", "fedcorr", "fednoro", "fedned"])
def test_a_method_that_needs_each_network_is_open_with_a_note(audit, clinics, strategy):
    settings = *clinics.values(), f"strategy.name={strategy}", "model.hidden=8"
    result = audit(*settings, label="label")
    assert result["privacy_level"] == "open"
    assert f"privacy.level=open, as strategy.name={strategy}" in " ".join(result["notes"])
    assert "without masks" in Path(result["out"], "sites/west/audit.html").read_text()
    with pytest.raises(InputError, match="cannot be masked, as strategy"):
        audit(*settings, "privacy.level=masked", label="label")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("required", "settings", "refusal"),
    [
        ({"level": "auto"}, "privacy.level=open", "only with privacy.level=masked"),
        ({"level": "auto"}, "privacy.level=auto strategy.name=median", None),
        ({"level": "masked"}, "privacy.level=auto strategy.name=median", "compares the sites"),
        ({"level": "masked"}, "privacy.level=auto", None),
        ({"level": "open"}, "privacy.level=masked", None),
        ({"least_sites": 3}, "privacy.level=masked", "privacy.least-sites=3 or more"),
        ({"least_sites": 3}, "privacy.level=open privacy.least-sites=3", "needs masked sums"),
        ({"least_sites": 2}, "privacy.level=masked privacy.least-sites=3", None),
        ({"total_epsilon": 9}, "privacy.level=masked", "needs privacy.epsilon"),
    ],
)
def test_a_site_refuses_a_run_that_breaks_its_rules(
    flower_apps, clinics, required, settings, refusal
):
    deployed = requiring(flower_apps(clinics), **required)
    if refusal:
        with pytest.raises(InputError, match=f"north refuses: .*{refusal}"):
            deployed.run(SHORT, *settings.split())
        assert not [reply for _, reply in deployed.heard if reply.values.get("north")]
    else:
        assert deployed.run(SHORT, *settings.split())["rounds"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("task", ["summary", "train"])
def test_a_site_sends_no_sums_without_masks_and_uses_none_twice(flower_apps, clinics, task):
    (deployed := flower_apps(clinics)).run(MASKED)
    call = next(c for c, _ in deployed.heard if c.task == task and "north" in c.sites)
    deployed.restart_nodes()
    for asked, cause in [(replace(call, masks=""), "only masked"), (call, "masks before")]:
        answer = deployed.send(deployed.nodes[0], Message(asked.to_record(), 2, "query"))()
        reply = Reply.from_record(answer.content)
        assert (reply.tensors, cause in reply.failures["north"]) == ({}, True)


@pytest.mark.slow
def test_a_site_checks_the_others_keys_against_its_roster(flower_apps, clinics):
    deployed = flower_apps(clinics)
    keys = {name: deployed.folder / name / "keys" for name in clinics}
    for name, own in keys.items():
        write_site_keys(own, b"", name, deployed.folder / f"sites/{name}.pub")
    with pytest.raises(InputError, match="north refuses: masked sums need its keys/roster"):
        deployed.run(MASKED)

    write_rosters(deployed.folder, keys.values())
    roster = (keys["north"] / SITE_ROSTER).read_bytes()
    (keys["west"] / "node.key").rename(real := deployed.folder / "real.key")
    write_site_keys(
        keys["west"], b"", "west", deployed.folder / "sites/west.pub"
    )  # the server's own
    with pytest.raises(InputError, match="north refuses: the key given for west"):
        deployed.run(MASKED)

    real.replace(keys["west"] / "node.key")
    deployed.run(MASKED)
    assert roster.count(b"\n") == 3
    assert "no roster" not in (deployed.folder / "north/runs/main/audit.html").read_text()
    (keyless := flower_apps(clinics)).run(MASKED)
    assert "no roster" in (keyless.folder / "north/runs/main/audit.html").read_text()


@pytest.mark.slow
def test_a_sites_total_epsilon_holds_across_runs_and_restarts(flower_apps, clinics):
    deployed = requiring(flower_apps(clinics), total_epsilon=3)
    private = MASKED | {"privacy.epsilon": 2, "privacy.public": clinics["north"]}
    for name in ("main", "second"):  # as Gaussian mechanisms, they come to 2.95
        deployed.out = deployed.folder / "server" / name
        deployed.run(private, {"out": str(deployed.out)})
    with pytest.raises(InputError, match=r"north refuses: .* to 3\.72, past its privacy\.total"):
        deployed.run(private, {"out": str(deployed.folder / "server/third")})


@pytest.mark.slow
def test_a_site_that_misses_the_judge_is_audited_by_the_model_with_a_note(flower_apps, clinics):
    deployed = flower_apps(clinics)
    deployed.meddle = lambda c, node: (node["site"], c.task) == ("west", "judge_gram") and "x"
    result = deployed.run(MASKED, "strategy.name=sift", "audit.judge=kernel")
    assert "The model judged the labels at west" in " ".join(result["notes"])
    assert all("relabel" in site for site in result["sites"])


def test_init_gives_each_site_a_roster_and_its_budget(clinics, tmp_path):
    words = "privacy.epsilon=2 privacy.unit=row privacy.total-epsilon=5 privacy.least-sites=3"
    words = [*map(str, clinics.values()), *words.split(), f"privacy.public={clinics['north']}"]
    manifest = create(words, "label", [], None, tmp_path / "made")
    assert "total-epsilon" not in (tmp_path / "made/server/run.toml").read_text()
    for site in manifest.sites:
        own = {k.removeprefix("privacy."): v for k, v in site.require.items() if "privacy" in k}
        assert own.items() >= {"total-epsilon": 5, "unit": "row", "least-sites": 3}.items()
        assert list(masking_keys(tmp_path / "made" / site.folder)[1]) == list(clinics)


@pytest.mark.slow
def test_running_sites_take_up_new_keys_between_runs_and_never_within_one(flower_apps, clinics):
    deployed = flower_apps(clinics)
    deployed.restart_nodes()
    deployed.restart_nodes = lambda: None
    keys = {name: deployed.folder / name / "keys" for name in clinics}

    def renew_keys():
        for name, own in keys.items():
            shutil.rmtree(own, ignore_errors=True)
            write_site_keys(own, b"", name, deployed.folder / f"sites/{name}.pub")
        write_rosters(deployed.folder, keys.values())

    def keys_used():
        specs = [call.masks for call, _ in deployed.heard if call.masks]
        return {MaskSpec.model_validate_json(spec).keys["north"] for spec in specs}

    def renew_and_stop(call, node):
        if call.task == "train" and node["site"] == "west":  # the others have taken step 1
            renew_keys()
        return call.round > 2 and "it is down"

    renew_keys()
    deployed.meddle = renew_and_stop
    with pytest.raises(RunError):
        deployed.run(MASKED)
    assert not [reply for _, reply in deployed.heard if reply.failures]
    assert len(keys_used()) == 1

    deployed.meddle = lambda call, node: None
    assert deployed.run("resume=true")["rounds"] == 3
    assert len(keys_used()) == 2

    renew_keys()
    shutil.rmtree(deployed.out)
    deployed.run(MASKED)
    assert len(keys_used()) == 3
