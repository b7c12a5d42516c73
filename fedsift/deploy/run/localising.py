"""Fit the server's description of a run to one site, so that the server names none of its files."""

import os
from pathlib import Path

from fedsift.config.schema import AT_SITES, Config
from fedsift.core.errors import InputError, Refusal
from fedsift.data.layout import spelled_like
from fedsift.data.paths import array_files
from fedsift.data.tables import Table
from fedsift.deploy.run.decisions import decisions_path
from fedsift.models.device import with_local_device
from fedsift.models.inference.frozen import FrozenEncoder
from fedsift.models.spec import CONVENTIONS, BackboneSpec, ModelSpec
from fedsift.sim.dataset import NoisyDataset


def localised_config(config: Config, data_path: str, folder: Path, run_id: str) -> Config:
    """Put the site's own paths and device in place of the server's.

    Args:
        config: The run's settings. Parsing them has refused any path that leaves a site's folder.
        data_path: The site's table, or its folder of files.
        folder: The site's folder.
        run_id: The run's id, by which its own audit is told from earlier ones.
    """
    requested = config.data
    if not requested.is_deployed():
        raise InputError("The server asks for data of its own choice.")

    # Arrays may be given as the folder that holds their file.
    if not requested.is_table() and os.path.isdir(data_path):  # noqa: PTH112
        files = array_files(Path(data_path), requested.suffix())
        if files:
            data_path = str(files[0])
    paths = {"path": data_path}
    if requested.edges:
        paths["edges"] = str(folder / requested.edges.removeprefix(AT_SITES))
    if requested.decisions:
        named = folder / requested.decisions.removeprefix(AT_SITES)
        paths["decisions"] = str(decisions_path(named, folder / "runs", run_id))

    local = requested.model_copy(update=paths)
    if local.is_table() != requested.is_table() or local.is_graph() != requested.is_graph():
        raise InputError(f"data.path is {requested.path}, but {data_path} is of another kind.")
    return with_local_device(config.model_copy(update={"data": local}))


def localised_model(model: ModelSpec, dataset: NoisyDataset) -> ModelSpec:
    """Return the description of the run's model, in a form that the site may store.

    ``fedsift predict`` follows it. So it names the frozen encoder that the site itself has loaded,
    and no other file.

    Raises:
        Refusal: The site's frozen encoder is not the server's.
    """
    frozen = dataset.frozen
    if not _is_same_backbone(frozen, model.backbone):
        raise Refusal("its copy of model.backbone is not the server's.")
    backbone = None
    if frozen and model.backbone:
        backbone = frozen.spec.model_copy(update={"resolution": model.backbone.resolution})
    conventions = {key: value for key, value in model.conventions.items() if key in CONVENTIONS}
    local_parts = {
        "backbone": backbone,
        "conventions": conventions,
        "absent_columns": _absent_columns(dataset, model.layout),
    }
    return model.model_copy(update=local_parts)


def _is_same_backbone(frozen: FrozenEncoder | None, expected: BackboneSpec | None) -> bool:
    if frozen and expected:
        return not frozen.difference(expected)
    return frozen is None and expected is None


def _absent_columns(dataset: NoisyDataset, layout: list[str]) -> list[str]:
    """Return those of the run's columns that the site's table lacks."""
    if not dataset.config.data.is_table():
        return []
    try:
        table = dataset.read()
    except InputError:  # a finished run's model is taken even if the files are gone
        return []
    assert isinstance(table, Table)
    site_columns = spelled_like(table.header, layout)
    return [name for name in layout if name not in site_columns]
