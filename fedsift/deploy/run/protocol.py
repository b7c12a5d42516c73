"""How a deployment's server describes a run to its sites, and how a site joins it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from fedsift.core.task import task
from fedsift.evaluation.scoring import Scorer
from fedsift.messages import Call
from fedsift.models.spec import ModelSpec
from fedsift.sim.dataset import NoisyDataset
from fedsift.store.files import write_atomically
from fedsift.store.site_folder import SiteFolder
from fedsift.store.site_run import SiteRun

REFUSED = "it refuses: "  # starts the reason of a site whose data or rules do not fit the run

Temperature = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class RunSpec(BaseModel):
    """The description of a run, which is a call's `Call.run` as JSON.

    The aliases of its fields are its keys in opening.json.

    Attributes:
        name: The name of the run's folder, at the server and at each site.
        id: Distinguishes the run from an earlier one of the same name.
        given: The settings by which sites read their data.
        settings: Once the run is open, the same with the defaults that suit the data.
        model: Once the run is open, its model.
    """

    model_config = ConfigDict(populate_by_name=True, serialize_by_alias=True)

    name: str = Field(alias="run")
    id: str = Field(pattern="^[0-9a-f]{8}$")
    given: dict[str, Any]
    settings: dict[str, Any] = {}
    model: ModelSpec | None = Field(None, alias="card")


def with_description(call: Call, site_folder: Path) -> Call:
    """Return a call with its `RunSpec`, which the server sends only when it has changed.

    The site keeps the latest on its disk, so that it may restart in the midst of a run.
    """
    path = site_folder / "runs" / ".description"
    if call.run:
        write_atomically(path, call.run)
        return call
    return replace(call, run=path.read_text("utf-8"))


@dataclass(frozen=True)
class ScoringContext:
    """The context of the scoring tasks at a site that has joined the run.

    It may hold true labels, so no method's task gets it.
    """

    dataset: NoisyDataset
    run: SiteRun

    def scorer(self) -> Scorer:
        """Return a scorer for this site's rows."""
        return self.dataset.scorer(self.run.spec, self.dataset.config)

    def folder_of(self, site: str) -> SiteFolder:
        """Return the folder of a site, as a scorer asks for it. There is only this one."""
        return SiteFolder(self.run.path)


@dataclass(frozen=True)
class Joining:
    """Says whether the run is being resumed, in which case the site reads its keys again."""

    resumed: bool


@task
def join(context: ScoringContext, request: Joining) -> None:
    """Have a site join the run. Making the context checks its rules, and claims its folder."""
