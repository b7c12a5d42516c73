"""Leave each site with the finished model, once the server has written its own.

A site usually has the model already, from scoring it, and is only told the verdict on it. The whole
model goes to the others: to all sites under differential privacy, where nothing is scored, and to
one that was away at the end, when the finished run is resumed.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedsift.core.federation import Federation
from fedsift.core.task import task
from fedsift.core.tensors import Tensors
from fedsift.deploy.run.protocol import Temperature
from fedsift.models.inference.predictor import read_weights
from fedsift.models.spec import ModelSpec
from fedsift.store.handover_file import read_handover, write_handover
from fedsift.store.result_file import read_result
from fedsift.store.site_run import SiteRun


@dataclass(frozen=True)
class SiteModel:
    """The finished model for one site. It has that site's offsets, and no other's."""

    state: Tensors
    temperature: Temperature
    offsets: list[float] | None


@dataclass(frozen=True)
class Handover:
    """The last request of a run.

    Attributes:
        model_learned: As in result.json. ``fedsift check`` needs it.
        model: None for a site that has it already.
    """

    model_learned: bool | None
    model: SiteModel | None = None


@task
def finish(run: SiteRun, request: Handover) -> None:
    """Complete the site's folder. The site's rows are not needed, and may have changed by now."""
    model = request.model
    if model:
        run.write_model(model.state, model.temperature, model.offsets)
    run.add_figures({"model_learned": request.model_learned})


def hand_over(
    federation: Federation, out: Path, sites: Sequence[str], scored: Collection[str]
) -> None:
    """Have some sites `finish`, and record which of them have. One that fails stops nothing.

    Args:
        federation: The way to the sites.
        out: The server's folder of the finished run.
        sites: The sites to ask.
        scored: Those of them that have scored the model, and so have it.
    """
    result = read_result(out, out)
    learned = result.get("model_learned")
    finished = set(read_handover(out))

    with_model = [site for site in sites if site in scored]
    if with_model:
        finished.update(federation.gather(finish, Handover(learned), with_model))

    without_model = [site for site in sites if site not in scored]
    if without_model:
        spec = ModelSpec.model_validate_json((out / "model.json").read_bytes())
        state = read_weights(out, result["model_sha256"])
        for group in _with_equal_offsets(without_model, spec):
            model = SiteModel(state, spec.temperature, spec.site_offsets.get(group[0]))
            finished.update(federation.gather(finish, Handover(learned, model), group))
    write_handover(out, finished)


def _with_equal_offsets(sites: Sequence[str], spec: ModelSpec) -> list[list[str]]:
    """Group the sites that can be sent the same request, as are all those without offsets."""
    groups: dict[tuple[float, ...], list[str]] = {}
    for site in sites:
        offsets = tuple(spec.site_offsets.get(site, ()))
        groups.setdefault(offsets, []).append(site)
    return list(groups.values())
