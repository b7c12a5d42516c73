"""What `fedsift deploy init` writes."""

import pytest
import yaml

import fedsift
from fedsift import InputError
from fedsift.deploy.folder.keys import registered_sites
from fedsift.deploy.folder.manifest import Manifest
from fedsift.deploy.setup.creation import create

ODD_NAME = "../St $Mary: <b>"


@pytest.fixture
def deployment(clinics, tmp_path):
    words = [*map(str, clinics.values()), f"data.test={clinics['north']}", "data.drop=x1,x2"]
    create(words, "label", [ODD_NAME], None, tmp_path / "out")
    return tmp_path / "out"


def compose_services(folder):
    return yaml.safe_load((folder / "docker-compose.yml").read_text())["services"]


@pytest.mark.slow
def test_each_site_gets_a_whole_folder_with_no_key_but_its_own(deployment):
    assert set(registered_sites(deployment / "server/keys").values()) == {
        "north",
        "south",
        "west",
        ODD_NAME,
    }
    secrets = [
        path
        for path in deployment.rglob("*.*")
        if path.is_file() and b"PRIVATE KEY-" in path.read_bytes()
    ]
    assert sorted(path.name for path in secrets) == ["node.key"] * 4 + ["server.key"]
    assert len({path.read_bytes() for path in secrets}) == 5
    assert {path.stat().st_mode & 0o777 for path in secrets} == {0o600}
    for folder in deployment.glob("sites/*"):
        (site,) = Manifest.read(folder).sites
        assert site.require == {
            "data.label": "label",
            "data.drop": ["x1", "x2"],
            "privacy.least-rows": 3,
            "privacy.least-sites": 2,
            "privacy.level": "auto",
        }
        assert (folder / site.data).exists()
        assert (folder / "image/fedsift/cli.py").exists()


@pytest.mark.slow
def test_a_simulations_config_is_deployed_unchanged(run, flower_apps, clinics, tmp_path):
    simulated = run(
        {"data.path": list(clinics.values())}, "data.label=label", "audit.judge=model", rounds=2
    )
    create([f"{simulated['out']}/config.toml"], None, [], "example.org:443", tmp_path / "out")
    result = flower_apps(clinics).run({"config": tmp_path / "out/server/run.toml"})
    assert result["model_sha256"] == simulated["model_sha256"]
    assert compose_services(tmp_path / "out")["gate"]["ports"] == ["443:9092"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": "lable"}, "Did you mean 'label'"),
        ({"remote": ["north"]}, "Two sites are called 'north'"),
        ({"remote": ["a\nb"]}, "cannot be the name"),
        ({"address": "https://x"}, "--address"),
        ({"address": "x:99999"}, "--address"),
        ({"words": []}, "2 to 500 sites, not 0"),
        ({"words": ["nowhere.csv"]}, "found no file"),
        ({"words": ["data.test=no*"], "remote": ["a", "b"]}, "data.test"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(clinics, tmp_path, change, message):
    given = {"words": list(map(str, clinics.values())), "label": "label", "remote": []}
    with pytest.raises(InputError, match=message):
        create(**given | {"address": None, "out": tmp_path / "new/out"} | change)
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_keys_are_never_overwritten(deployment):
    with pytest.raises(InputError, match="not empty"):
        create([], "label", ["a", "b"], None, deployment)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "neither a server nor a site"),
        ("format = 2", "has format 2"),
        ('sites = [{ name = "a", folder = ".", data = "" }]', "sites.0.data"),
    ],
)
def test_an_unfit_manifest_is_refused(tmp_path, text, message):
    (tmp_path / "deployment.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        Manifest.read(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("words", [[], ["trainer.name=gce"], ["strategy.name=fedcova"]])
def test_remote_sites_get_what_their_pilot_got(flower_apps, clinics, tmp_path, words):
    words = ["rounds=2", "model.hidden=8", *words]
    pilot = fedsift.audit(*clinics.values(), *words, label="label", out=tmp_path / "pilot")
    create(words, "label", list(clinics), None, tmp_path / "out")

    deployed = flower_apps(clinics)
    result = deployed.run(tmp_path / "out/server/run.toml")

    for key in ("strategy", "model_sha256", "privacy_level"):
        assert result[key] == pilot[key]
    for site in clinics:
        corrected = (deployed.folder / site / "runs/main/corrected.csv").read_text()
        assert corrected == (tmp_path / "pilot/sites" / site / "corrected.csv").read_text()
