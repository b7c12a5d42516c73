"""What makes a deployed site's folder a run of its own: its settings, its figures and the model.

`SiteFolder` has the audit and the state, which a simulated site has too. Nothing that is written
here is about another site. The files come in this order:

1. config.toml, when the site joins the run.
2. result.json, with the audit. The model's scores are added later.
3. model.safetensors and model.json, at the end.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsift.auditing.stages.bounds import NoiseBound
from fedsift.config.schema import Config
from fedsift.core.errors import Refusal
from fedsift.core.tensors import Tensors
from fedsift.models.networks.network import Model
from fedsift.models.spec import ModelSpec
from fedsift.reports.commands import ADAPTED_FOLDER
from fedsift.store.audit_figures import Figures, Totals, overall_figures, site_figures
from fedsift.store.config_file import write_reading_settings
from fedsift.store.files import write_atomically
from fedsift.store.model_file import write_model
from fedsift.store.result_file import FORMAT, read_result


@dataclass(frozen=True)
class SiteRun:
    """A deployed site's folder for one run.

    Attributes:
        path: The folder.
        site: The site's name.
        config: The run's settings.
        spec: The description of the run's model.
    """

    path: Path
    site: str
    config: Config
    spec: ModelSpec

    def prepare(self) -> None:
        """Write config.toml if it is missing, and make room for the shared model.

        Release 01157fd wrote no config.toml, and put an adapted model where the shared one goes.
        """
        if (self.path / "config.toml").exists():
            return
        for name in ("model.safetensors", "model.json"):
            if (self.path / name).exists():
                (self.path / ADAPTED_FOLDER).mkdir(exist_ok=True)
                (self.path / name).replace(self.path / ADAPTED_FOLDER / name)
        write_reading_settings(self.path, self.config)

    def write_audit_figures(self, totals: Totals) -> None:
        """Write result.json anew, from the totals of the site's audit."""
        result = self._empty_result() | overall_figures([totals], NoiseBound())
        (entry,) = result["sites"]
        entry.update(site_figures(totals, self.spec.classes))
        entry["offsets"] = totals.get("offsets")
        write_site_result(self.path, result)

    def add_figures(self, figures: Figures) -> None:
        """Add figures on the model to result.json. A site that missed the audit has none yet."""
        write_site_result(self.path, self._result() | figures)

    def offsets(self) -> list[float] | None:
        """Return the C offsets that the site has fitted in its audit, if it has."""
        (entry,) = self._result()["sites"]
        offsets: list[float] | None = entry.get("offsets")
        return offsets

    def write_model(self, state: Tensors, temperature: float, offsets: list[float] | None) -> None:
        """Store the shared model, as one that takes every new row to be this site's.

        Args:
            state: The model's tensors, as the server has sent them.
            temperature: That of its softmax.
            offsets: The C numbers that are added to its logits at this site, if any.

        Raises:
            Refusal: These are not the parts of the run's model. Nothing has been written.
        """
        calibration = {
            "site": self.site,
            "temperature": temperature,
            "site_offsets": {self.site: offsets} if offsets else {},
        }
        model = Model(self.spec.architecture)
        try:
            model.load_state_dict(state)
            spec = ModelSpec.model_validate(dict(self.spec) | calibration)
        except (RuntimeError, ValueError):
            raise Refusal("the model that it was sent is not of the run's network.") from None
        write_model(self.path, state, spec)

    def _result(self) -> dict[str, Any]:
        if (self.path / "result.json").exists():
            return read_result(self.path, self.path)
        return self._empty_result()

    def _empty_result(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "site": self.site,
            "strategy": self.config.strategy.name,
            "classes": self.spec.classes,
            "reviewable": self.config.data.is_table(),
            "sites": [{"name": self.site, "folder": "."}],
        }


def write_site_result(folder: Path, result: Mapping[str, Any]) -> None:
    """Write a deployed site's result.json. Unlike a run's, it is not meant to be shared."""
    text = json.dumps(result, indent=2, allow_nan=False, ensure_ascii=False)
    write_atomically(folder / "result.json", text + "\n")
