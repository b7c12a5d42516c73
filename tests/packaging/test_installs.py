"""Installs that lack a package. benchmarks/installs.py resolves them for each system."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import fedsift
from fedsift import InputError
from fedsift.engines import choice as engines

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
OPTIONAL = ("onnx", "onnxscript", "pymetis", "ray")
SMALL = {"rounds": 1, "sites.count": 2, "data.limit": 100}


@pytest.fixture
def lacking(monkeypatch):
    for name in OPTIONAL:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(engines, "can_spawn", lambda on_gpu: False)  # as on Windows


@pytest.mark.parametrize(
    ("system", "machine", "has_wheel"),
    [
        ("linux", "x86_64", True),
        ("darwin", "arm64", True),
        ("linux", "aarch64", False),
        ("win32", "AMD64", False),
    ],
)
def test_pymetis_is_required_only_where_it_has_a_wheel(system, machine, has_wheel):
    (need,) = (Requirement(line) for line in PROJECT["dependencies"] if "pymetis" in line)
    assert need.marker.evaluate({"sys_platform": system, "platform_machine": machine}) == has_wheel


@pytest.mark.slow
def test_runs_sweeps_and_sites_import_none_of_them(tmp_path):
    code = f"""
import sys
sys.modules.update(dict.fromkeys({OPTIONAL}))
import fedsift, fedsift.apps, fedsift.deploy.services.site, fedsift.estimators
assert not fedsift.sweep({{"seeds": 2}}, {SMALL}, workers=1, out="sweep")["error"].count()
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert len(list(tmp_path.rglob("result.json"))) == 2


def test_without_ray_the_sites_take_turns_and_a_call_for_it_is_refused(lacking, tmp_path, caplog):
    assert fedsift.run(SMALL, workers=2, out=tmp_path / "auto")["rounds"] == 1
    assert "the sites take turns" in caplog.text
    for key in ("engine=ray", "ray.address=auto"):
        with pytest.raises(InputError, match="needs ray, which is missing"):
            fedsift.run(SMALL, key, out=tmp_path / "ray")
        with pytest.raises(InputError, match="needs ray, which is missing"):
            fedsift.sweep({}, SMALL, key, out=tmp_path / "ray")
    assert not list(tmp_path.glob("ray/config.toml"))


def test_what_needs_pymetis_or_onnx_says_how_to_get_it(lacking, run, graph, tmp_path):
    with pytest.raises(InputError, match=r"pip install pymetis.*such as iid"):
        run(graph)
    finished = fedsift.load(run(graph, "sites.partition=iid", rounds=1)["out"])
    with pytest.raises(InputError, match="pip install onnx onnxscript"):
        finished.export(tmp_path / "model.onnx")
