"""The compose files, the image's entry point, and the copier of single files."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from fedsift.deploy.docker import compose, file_copy, image
from fedsift.deploy.folder.manifest import Manifest, ServerEntry, SiteEntry
from fedsift.deploy.services import demo, local
from fedsift.deploy.services.definition import define_services
from fedsift.deploy.services.proxy import proxy_exceptions
from fedsift.deploy.setup.creation import create

ROOT = Path(__file__).parents[3]
ODD_NAME = "../St $Mary: <b>"

needs_compose = pytest.mark.skipif(not shutil.which("docker-compose"), reason="no docker-compose")
needs_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")


@pytest.fixture
def deployment(clinics, tmp_path):
    words = [*map(str, clinics.values()), f"data.test={clinics['north']}"]
    create(words, "label", [ODD_NAME], None, tmp_path / "out")
    return tmp_path / "out"


def compose_services(folder):
    return yaml.safe_load((folder / "docker-compose.yml").read_text())["services"]


def bound_paths(container):
    return [mount["source"] for mount in container.get("volumes", ()) if mount["type"] == "bind"]


def resolved_services(folder, **variables):
    """Return the services as Docker Compose understands them."""
    command = ["docker-compose", "--profile=commands", "config", "--format=json"]
    environment = {"PATH": os.environ["PATH"], **variables}
    return json.loads(subprocess.check_output(command, cwd=folder, env=environment))["services"]


def test_the_checkouts_files_are_the_definitions():
    assert (ROOT / "docker-compose.yml").read_text() == compose.compose_file(demo.MANIFEST)
    assert (ROOT / "Dockerfile").read_text() == image.DOCKERFILE
    assert not [service for service in compose_services(ROOT).values() if "ports" in service]


def test_a_written_image_can_export_to_onnx(tmp_path):
    def requirements(folder):
        project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        lines = project["optional-dependencies"]["onnx"]
        return {canonicalize_name(Requirement(line).name) for line in lines}

    image.write_image(tmp_path)
    assert requirements(tmp_path) == requirements(ROOT)


@pytest.mark.slow
def test_running_submit_starts_every_service_so_that_no_exit_need_stop_the_rest(deployment):
    for folder in (ROOT, deployment):
        services = compose_services(folder)
        assert services.pop("submit")["depends_on"] == list(services)
        assert "--exit-code-from" not in (folder / "docker-compose.yml").read_text()


@pytest.mark.slow
@needs_compose
def test_docker_compose_accepts_every_file(deployment):
    commands = []
    for folder in [ROOT, deployment, *deployment.glob("sites/*")]:
        for service in resolved_services(folder).values():
            assert Path(service["build"]["context"], "Dockerfile").exists()
            assert all(Path(source).exists() for source in bound_paths(service))
            assert "deploy" not in service  # which asks for a GPU
            commands += service["command"] or []
    assert f"--name={ODD_NAME}" in [word.replace("$$", "$") for word in commands]


@pytest.mark.slow
def test_containers_run_what_local_processes_do(deployment):
    containers = compose_services(deployment)
    manifest = Manifest.read(deployment)
    with ExitStack() as reservations:
        platform = local.LocalPlatform(manifest, deployment, reservations)
        local_services = define_services(manifest, platform, ["--run=main", "--resume"])
    for service in local_services:
        container = containers.pop(service.name)
        assert [word.split("=")[0] for word in service.command] == [
            word.split("=")[0] for word in container["command"]
        ]
        mounted = [mount["target"] for mount in container["volumes"]]
        paths = [word.partition("=")[2] for word in container["command"] if "=/" in word]
        if service.name != "submit":  # whose settings the SuperLink reads
            assert all(path.startswith(tuple(mounted)) for path in paths)
        assert ("healthcheck" in container) == (container["restart"] != "no")
        published = ["127.0.0.1:9092:9092"] if service.name == "gate" else None
        assert container.get("ports") == published
    assert all(name.startswith("copy-") for name in containers)


@pytest.mark.slow
def test_services_mount_only_their_own_folders_and_copiers_only_one_file(deployment, clinics):
    containers = compose_services(deployment)
    assert containers["superlink"]["networks"] == ["control"]
    assert set(bound_paths(containers["superlink"])) == {
        "./server",
        "./server/keys",
        "./server/runs",
    }
    assert bound_paths(containers["gate"]) == ["./server/keys"]

    files = {"superlink": clinics["north"]}
    for number, (name, file) in enumerate(clinics.items()):
        site = containers[f"site-{number}-{name}"]
        assert site["networks"] == ["sites"]
        assert bound_paths(site) == [f"./sites/{name}"]
        files[f"site-{number}-{name}"] = file
    for reader, file in files.items():
        (copy,) = [mount for mount in containers[reader]["volumes"] if mount["type"] == "volume"]
        copier = containers[copy["source"]]
        assert copy["read_only"]
        assert bound_paths(copier) == [str(file)]
        assert copier["command"][-1] == f"/copy/{Path(file).name}"
        assert copier["network_mode"] == "none"


@pytest.mark.parametrize(
    ("data", "has_copier", "path_for_commands"),
    [
        ("data", False, None),
        ("rows.parquet", False, None),  # a folder, despite its name
        ("../table", True, "/table"),  # a file, despite its name
        ("/not/yet/there.csv", True, "/not/yet/there.csv"),
    ],
)
def test_a_sites_service_and_its_commands_find_its_data(
    tmp_path, data, has_copier, path_for_commands
):
    (tmp_path / "site/rows.parquet").mkdir(parents=True)
    (tmp_path / "table").touch()
    manifest = Manifest(sites=[SiteEntry(name="north", folder=".", data=data)])
    services = yaml.safe_load(compose.compose_file(manifest, tmp_path / "site"))["services"]
    assert ("copy-site-0-north-data" in services) == has_copier
    targets = [mount["target"] for mount in services["fedsift"]["volumes"]]
    assert targets == ["/site", *filter(None, [path_for_commands])]
    for name in ("fedsift", "review"):
        assert services[name]["profiles"]  # so that `up` does not start it
        assert services[name]["image"] == services["site-0-north"]["image"]
    assert services["review"]["ports"][0].startswith("127.0.0.1:")


@needs_compose
def test_only_the_services_that_ask_for_a_gpu_get_one_and_pytorch_with_cuda(tmp_path):
    sites = [SiteEntry(name=name, folder=name, data=name, gpu=name == "a") for name in "ab"]
    Manifest(server=ServerEntry(folder="server", gpu=True), sites=sites).write(tmp_path)
    (tmp_path / "docker-compose.yml").write_text(compose.compose_file(Manifest.read(tmp_path)))
    for name, service in resolved_services(tmp_path).items():
        torch_index = service["build"].get("args", {}).get("TORCH_INDEX")
        if name in ("superlink", "site-0-a"):
            (device,) = service["deploy"]["resources"]["reservations"]["devices"]
            assert device["capabilities"] == ["gpu"]
            assert torch_index == "https://pypi.org/simple"
        else:
            assert "deploy" not in service
            assert torch_index is None
    for service in resolved_services(tmp_path, TORCH_INDEX="mirror").values():
        assert service["build"]["args"]["TORCH_INDEX"] == "mirror"


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, "gate"),
        ({"NO_PROXY": ".hospital.org, gate"}, ".hospital.org,gate"),
        ({"no_proxy": "a", "NO_PROXY": "b"}, "a,b,gate"),
        ({"no_proxy": "*"}, "*"),
    ],
)
def test_the_users_exceptions_from_a_proxy_are_kept(environment, expected):
    variables = proxy_exceptions(["gate"], environment)
    assert variables == {"no_proxy": expected, "NO_PROXY": expected}


def run_entrypoint(script, **variables):
    command = [sys.executable, "-m", "fedsift.deploy.docker.entrypoint", "sh", "-c", script]
    environment = {"PATH": os.defpath, **variables}
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)


def test_a_command_reaches_the_other_services_directly_and_keeps_the_proxy_for_the_rest():
    result = run_entrypoint("echo $no_proxy $HTTPS_PROXY", NO_PROXY="mine", HTTPS_PROXY="proxy")
    assert result.stdout == "mine,127.0.0.1,localhost,superlink,gate proxy\n"


@pytest.fixture
def site_folder():
    """A private folder with a key. Unlike `tmp_path`, it can be reached by another owner."""
    with tempfile.TemporaryDirectory() as name:
        Path(name, "keys").mkdir(0o700)
        Path(name, "keys/node.key").touch(0o600)
        yield Path(name)


@needs_root
@pytest.mark.parametrize("owner", [0, 1234])  # The first is what a rootless engine shows.
def test_a_command_runs_as_the_owner_of_its_folder_without_capabilities(site_folder, owner):
    for path in [site_folder, *site_folder.rglob("*")]:
        os.chown(path, owner, owner)
    script = f"cat {site_folder}/keys/node.key && id -u && grep CapPrm /proc/self/status"
    result = run_entrypoint(script, FEDSIFT_OWNER_OF=str(site_folder))
    assert result.stdout.split() == [str(owner), "CapPrm:", "0" * 16]


@needs_root
def test_a_key_that_cannot_be_read_is_refused_before_the_command_starts(site_folder):
    for path in [site_folder, site_folder / "keys"]:
        os.chown(path, 1234, 1234)
    result = run_entrypoint("echo started", FEDSIFT_OWNER_OF=str(site_folder))
    assert (result.returncode, result.stdout) == (2, "")
    assert "keys/node.key. Give the whole folder to one user" in result.stderr


def test_a_copy_follows_its_file_and_is_gone_once_that_is_replaced(tmp_path, monkeypatch):
    original, copy = tmp_path / "original", tmp_path / "north.csv"
    original.write_text("first")
    sources = [b"/home/north.csv"]
    edits = [lambda: original.write_text("the second"), lambda: sources.append(b"/home/north.csv~")]
    copied = []

    def edit_in_place_of_sleep(seconds):
        copied.append(copy.read_text())
        edits.pop(0)()

    monkeypatch.setattr(file_copy, "_mount_source", lambda path: sources[-1])
    monkeypatch.setattr(file_copy.time, "sleep", edit_in_place_of_sleep)
    file_copy.keep_copy(original, copy)
    assert copied == ["first", "the second"]
    assert list(tmp_path.iterdir()) == [original]
