"""A strategy with a statistic, a key and a metric of its own is one file and one registry line."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest

import fedsift
from fedsift import strategies
from fedsift.config import registry

PAGE = Path(__file__).parents[2] / "docs/architecture.md"


@pytest.fixture
def drift(tmp_path, monkeypatch):
    """The architecture page's own example, as a file among the strategies."""
    (source,) = re.findall(r'```python\n(""".*?)```', PAGE.read_text("utf-8"), re.DOTALL)
    (tmp_path / "drift.py").write_text(source, "utf-8")
    monkeypatch.setattr(strategies, "__path__", [*strategies.__path__, str(tmp_path)])
    importlib.invalidate_caches()
    line = registry.StrategyLine("drift:Drift", registry.OWN)
    monkeypatch.setitem(registry.STRATEGIES.built_in, "drift", line)


def test_it_runs_reports_its_metric_resumes_and_deploys(drift, run, metrics, flower_apps, clinics):
    settings = "strategy.name=drift strategy.keep=0.5 data.label=label rounds=3 audit.judge=model"
    result = run({"data.path": list(clinics.values())}, *settings.split())
    drifts = [line["drift"] for line in metrics(result)]
    assert np.all(np.array(drifts) > 0)

    deployed = flower_apps(clinics)
    deployed.meddle = lambda call, node: call.round > 1 and "away"
    with pytest.raises(fedsift.RunError):
        deployed.run(*settings.split())
    deployed.meddle = lambda call, node: None
    resumed = deployed.run("resume=true")
    assert [line["drift"] for line in metrics(resumed)] == drifts
    assert resumed["model_sha256"] == result["model_sha256"]
    with pytest.raises(fedsift.InputError, match=r"strategy\.keep"):
        run("strategy.name=drift", "strategy.keep=2")
