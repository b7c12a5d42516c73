"""A stored model, applied to new rows."""

import hashlib
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from pydantic import ValidationError
from torch import Tensor, nn

from fedsift.config.user_code import is_reference
from fedsift.core.errors import InputError, some
from fedsift.core.lazy_rows import LazyRows
from fedsift.core.tensors import Array, Tensors
from fedsift.data.arrays import Arrays
from fedsift.data.cells import names
from fedsift.data.columns.comparison import new_row_notes
from fedsift.data.columns.dates import days
from fedsift.data.columns.encoders import (
    CLIP,
    ImageEncoder,
    MatrixEncoder,
    TableEncoder,
    TensorEncoder,
)
from fedsift.data.columns.image_column import image_column, readable
from fedsift.data.columns.vectors import parts, with_parts
from fedsift.data.layout import matrix_columns
from fedsift.data.paths import one_file
from fedsift.data.readers.any_table import read_table
from fedsift.data.readers.mat_file import mat_features
from fedsift.data.readers.npz_file import npz_features
from fedsift.data.readers.python_objects import Frames
from fedsift.data.site_data import Features
from fedsift.data.tables import Table
from fedsift.models.device import choose_device, repeatable
from fedsift.models.inference.frozen import Frozen, Progress
from fedsift.models.inference.predictions import Predictions
from fedsift.models.inference.site_offsets import offsets_of_new_rows
from fedsift.models.networks.architecture import Architecture
from fedsift.models.networks.network import Model, infer
from fedsift.models.spec import ModelSpec


class Predictor:
    def __init__(
        self, folder: Path, factory: str | None, device: str, sha256: str | None = None
    ) -> None:
        """A folder's own word is never a reason to import code. ``factory`` is the user's.

        ``sha256`` is what result.json says of the model.
        """
        self._device = choose_device(device)
        try:
            self.spec = ModelSpec.model_validate_json((folder / "model.json").read_bytes())
            self.model = Model(_with_factory(self.spec.architecture, factory))
            self.model.load_state_dict(_weights(folder, sha256 or self.spec.model_sha256))
        except ValidationError as error:
            first = error.errors()[0]
            newer = "a newer fedsift wrote it" if first["loc"] == ("format",) else first["msg"]
            raise InputError(f"{folder / 'model.json'} cannot be read: {newer}.") from None
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            raise InputError(f"The model in {folder} cannot be read: {error}") from None
        self.model.to(self._device)

    def predict(
        self, paths: list[str], frames: Frames, progress: Progress, notes: list[str]
    ) -> Predictions:
        matrix = self._from_matrix_file(paths, notes)
        if matrix is not None:
            scores = self._scored(matrix, notes)
            return Predictions(self.spec, scores.softmax(1).numpy(), np.arange(len(scores)))
        table = self.read(paths, frames, notes)
        usable, _, scores = self.scores(table, progress, notes)
        probabilities = np.full((len(table), len(self.spec.classes)), np.nan)
        probabilities[usable.picked] = scores.softmax(1).numpy()
        sources: dict[str, Any] = {"file": table.files} if len(table.parts) > 1 else {}
        sources |= {"image": table.cells("image")} if table.parts[0].is_folder else {}
        return Predictions(self.spec, probabilities, table.rows, sources)

    def embed(self, paths: list[str], frames: Frames, progress: Progress) -> Array:
        """Return the n × d inputs of the model's classifier, with NaN for an unreadable row."""
        matrix = self._from_matrix_file(paths, [])
        if matrix is not None:
            return _inferred(self.model.network, matrix, "features").numpy()
        table = self.read(paths, frames, [])
        usable, _, inputs = self._encoded(table, progress, [], ())
        features = _inferred(self.model.network, inputs, "features").numpy()
        embedded = np.full((len(table), features.shape[1]), np.nan, features.dtype)
        embedded[usable.picked] = features
        return embedded

    def read(self, paths: list[str], frames: Frames, notes: list[str]) -> Table:
        known = self.spec.layout or [getattr(self.spec.encoder, "column", "")]
        return read_table(paths, "FILE", known, notes, frames, self.spec.reading, for_model=True)

    def scores(
        self, table: Table, progress: Progress, notes: list[str], unused: Collection[str] = ()
    ) -> tuple[Table, Features, Tensor]:
        """Return the rows that can be read, their features, and their n × C calibrated logits.

        A row that names a known site has that site's offsets added.
        A model of a plain matrix takes all columns but the ``unused``.
        """
        usable, named, features = self._encoded(table, progress, notes, unused)
        scores = self._scored(features, notes)
        if self.spec.site_offsets:
            scores += torch.from_numpy(offsets_of_new_rows(named, self.spec, notes))
        return usable, features, scores

    def _from_matrix_file(self, paths: list[str], notes: list[str]) -> Features | None:
        """Return the scaled rows of a single .mat or .npz file, if the model takes a matrix."""
        encoder = self.spec.encoder
        reader = {".mat": mat_features, ".npz": npz_features}.get(Path(paths[0]).suffix.lower())
        if not (reader and isinstance(encoder, MatrixEncoder) and len(paths) == 1):
            return None
        return _scaled(reader(one_file(paths[0], "FILE"), encoder.width), encoder, notes)

    def _encoded(
        self, table: Table, progress: Progress, notes: list[str], unused: Collection[str]
    ) -> tuple[Table, Table, Features]:
        """Return the rows that can be read, the same with training's names, and their features."""
        encoder = self.spec.encoder
        if self._frozen and isinstance(encoder, ImageEncoder | TableEncoder):
            self._frozen.progress = progress
            self._frozen.expect(len(table) * encoder.passes())
        if isinstance(encoder, ImageEncoder):
            usable, features = self._from_images(table, encoder, notes)
            table = usable
        elif isinstance(encoder, TableEncoder):
            usable = table
            table = self._with_column_names(table, encoder)
            features = self._from_columns(table, encoder, notes)
        elif isinstance(encoder, TensorEncoder):
            usable, features = table, self._from_tensors(table, encoder)
        else:
            usable = table
            features = _scaled(_from_matrix(table, encoder.width, unused), encoder, notes)
        return usable, table, features

    @cached_property
    def _frozen(self) -> Frozen | None:
        if (spec := self.spec.backbone) is None:
            return None
        frozen = Frozen(spec.name, self._device, spec.revision, pooling=spec.pooling)
        if part := frozen.difference(spec):
            raise InputError(f"The {part} of {spec.name} have changed since the model was trained.")
        frozen.resolution = spec.resolution
        return frozen

    def _from_images(
        self, table: Table, encoder: ImageEncoder, notes: list[str]
    ) -> tuple[Table, Features]:
        named = [encoder.column] if encoder.column in table.columns else table.columns
        if not (column := image_column(table, named, [])):
            raise InputError(f"The model needs images, but {table.source} holds or names none.")
        usable, _ = readable(table, column, notes)
        return usable, encoder.model_copy(update={"column": column}).encode(usable, self._frozen)

    def _with_column_names(self, table: Table, encoder: TableEncoder) -> Table:
        """Give the columns of an array, or of a file without a header, their names in training."""
        used = [column.name for column in encoder.columns]
        if len(encoder.vectors) == 1 and table.columns == matrix_columns(*encoder.vectors.values()):
            own = parts(*next(iter(encoder.vectors.items())))  # an array stands for the vectors
            frame = table.frame.set_axis(own, axis=1)
            return replace(table, frame=frame, parts_of_vectors=frozenset(own))
        return table.named_like(self.spec.layout, self.spec.unused, used)

    def _from_columns(self, table: Table, encoder: TableEncoder, notes: list[str]) -> Features:
        table = with_parts(table, encoder.vectors)
        notes += new_row_notes(table, encoder)
        features = encoder.encode(table, self._frozen)
        for column in encoder.columns:
            name = table.named(column.name, "FILE")
            unread, kind = 0, column.kind
            if column.kind == "number":
                unread = int(table.numbers(name)[1].sum())
            elif column.kind == "date":
                cells = table.cells(name)
                unread = int((np.isnan(days(cells, column.day_first)) & (names(cells) != "")).sum())
            if unread:
                notes.append(f"In {name!r}, {unread:,} cell(s) are not {kind}s: read as missing.")
        return features

    def _from_tensors(self, table: Table, encoder: TensorEncoder) -> Features:
        if encoder.columns and not all(part.given for part in table.parts):
            names = [column.name for column in encoder.columns]
            table = table.named_like(self.spec.layout, self.spec.unused, names)
        return encoder.encode(table)

    def _scored(self, features: Features, notes: list[str]) -> Tensor:
        if self.spec.graph:
            notes.append("The model was trained on a graph. Without edges it is less accurate.")
        scores = _inferred(self.model, features).double() / self.spec.temperature
        if count := int(scores.isnan().any(1).sum()):
            raise InputError(f"The network gives NaN for {count:,} rows. Do they hold NaN?")
        return scores


def _inferred(module: nn.Module, features: Features, method: str = "forward") -> Tensor:
    rows = features if isinstance(features, LazyRows) else torch.from_numpy(features)
    with repeatable():
        return infer(module, rows, method)


def _weights(folder: Path, sha256: str | None) -> Tensors:
    content = (path := folder / "model.safetensors").read_bytes()
    if sha256 and hashlib.sha256(content).hexdigest() != sha256:
        raise InputError(f"{path} is damaged or replaced: it does not have the run's model_sha256.")
    return safetensors.torch.load(content)


def _with_factory(architecture: Architecture, factory: str | None) -> Architecture:
    if not is_reference(stored := architecture.name):
        if factory:
            raise InputError(f"The model is fedsift's {stored}, and takes no network of yours.")
        return architecture
    if not is_reference(factory):
        raise InputError(
            f"The model's network comes from {stored}, and loading it runs that code. If you trust "
            f"it, give --model {stored}, or in Python fedsift.load(folder, model=the_function)."
        )
    return replace(architecture, name=str(factory))


def _scaled(matrix: Features, encoder: MatrixEncoder, notes: list[str]) -> Features:
    features = encoder.scaled(matrix)
    if encoder.columns and (far := np.flatnonzero((np.abs(features) >= CLIP).mean(0) > 0.5)).size:
        notes.append(
            f"Check {some(encoder.columns[n].name for n in far)}: far from the training rows."
        )
    return features


def _from_matrix(table: Table, width: int, unused: Collection[str]) -> Features:
    columns = [name for name in table.columns if name not in unused]
    if (found := len(columns)) != width:
        raise InputError(f"The model needs {width} columns; {table.source} has {found}.")
    matrix = np.column_stack([table.numbers(name)[0] for name in columns])
    return Arrays(Path(table.source), ["rows"], lambda _: matrix).features("rows", len(table))
