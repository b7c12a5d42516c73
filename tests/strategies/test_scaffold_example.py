"""A strategy with state at the server and at the sites is one file, and perhaps a registry line."""

from pathlib import Path

import pytest

import fedsift
from fedsift import strategies
from fedsift.config import registry

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize("name", ["plugin/scaffold.py", "plugin/jitter.py", "project/networks.py"])
def test_the_guide_shows_the_example(name):
    assert (EXAMPLES / name).read_text("utf-8") in (ROOT / "docs/extending.md").read_text("utf-8")


@pytest.mark.slow
def test_it_runs_resumes_and_deploys_under_masks(run, flower_apps, clinics, monkeypatch):
    monkeypatch.setattr(strategies, "__path__", [*strategies.__path__, str(EXAMPLES / "plugin")])
    line = registry.StrategyLine("scaffold:Scaffold")
    monkeypatch.setitem(registry.STRATEGIES.built_in, "scaffold", line)
    settings = (
        "strategy.name=scaffold data.label=label rounds=3 audit.judge=model privacy.level=masked"
    )
    result = run({"data.path": list(clinics.values())}, *settings.split())

    deployed = flower_apps(clinics)
    deployed.meddle = lambda call, node: call.round > 1 and "away"
    with pytest.raises(fedsift.RunError):
        deployed.run(*settings.split())
    deployed.meddle = lambda call, node: None
    assert deployed.run("resume=true")["model_sha256"] == result["model_sha256"]
