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
from fedsift.core.arrays import Array
from fedsift.core.errors import InputError, some
from fedsift.core.lazy_rows import LazyRows
from fedsift.core.notes import add_note, add_notes, discard_notes
from fedsift.core.tensors import Tensors
from fedsift.data.array_types import Features
from fedsift.data.cells import as_names
from fedsift.data.columns.comparison import new_row_notes
from fedsift.data.columns.dates import as_days
from fedsift.data.columns.encoders import (
    CLIP,
    ImageEncoder,
    MatrixEncoder,
    TableEncoder,
    TensorEncoder,
)
from fedsift.data.columns.image_column import find_image_column, readable_rows
from fedsift.data.columns.vectors import part_names, with_parts
from fedsift.data.layout import matrix_columns, spelled_like
from fedsift.data.named_arrays import NamedArrays
from fedsift.data.paths import existing_file
from fedsift.data.readers.any_table import read_table
from fedsift.data.readers.mat_file import mat_features
from fedsift.data.readers.npz_file import npz_features
from fedsift.data.readers.python_objects import Frames
from fedsift.data.tables import Table
from fedsift.models.device import choose_device, repeatable
from fedsift.models.inference.frozen import FrozenEncoder, Progress
from fedsift.models.inference.predictions import Predictions
from fedsift.models.inference.site_offsets import offsets_of_new_rows
from fedsift.models.networks.architecture import Architecture
from fedsift.models.networks.network import Model, infer
from fedsift.models.spec import ModelSpec


class Predictor:
    """Loads a stored model, and applies it to new rows after encoding them as in training.

    In its methods, ``paths`` name files or keys of ``frames``, which holds the objects given from
    Python, and ``progress`` receives the progress of a frozen encoder.

    Args:
        folder: The folder with model.json and model.safetensors.
        factory: The user's ``package.module:function``, if the network is their own. Code that only
            the folder names is never imported.
        device: Where the model runs.
        sha256: The hash of the weights, if result.json has it.

    Raises:
        InputError: The model cannot be read, or needs a factory that was not given.
    """

    def __init__(
        self, folder: Path, factory: str | None, device: str, sha256: str | None = None
    ) -> None:
        self._device = choose_device(device)
        try:
            self.spec = ModelSpec.model_validate_json((folder / "model.json").read_bytes())
            self.model = Model(_with_factory(self.spec.architecture, factory))
            self.model.load_state_dict(read_weights(folder, sha256 or self.spec.model_sha256))
        except ValidationError as error:
            first = error.errors()[0]
            reason = "a newer fedsift wrote it" if first["loc"] == ("format",) else first["msg"]
            raise InputError(f"{folder / 'model.json'} cannot be read: {reason}.") from None
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            raise InputError(f"The model in {folder} cannot be read: {error}") from None
        self.model.to(self._device)

    def predict(self, paths: list[str], frames: Frames, progress: Progress) -> Predictions:
        """Return each row's class probabilities. They are NaN for an image that cannot be read."""
        matrix = self._read_matrix_file(paths)
        if matrix is not None:
            scores = self._logits(matrix)
            return Predictions(self.spec, scores.softmax(1).numpy(), np.arange(len(scores)))
        table = self.read(paths, frames)
        usable, _, scores = self.scores(table, progress)
        probabilities = np.full((len(table), len(self.spec.classes)), np.nan)
        probabilities[usable.positions] = scores.softmax(1).numpy()
        sources: dict[str, Any] = {}
        if len(table.parts) > 1:
            sources["file"] = table.files
        if table.parts[0].is_folder:
            sources["image"] = table.cells("image")
        return Predictions(self.spec, probabilities, table.rows, sources)

    def embed(self, paths: list[str], frames: Frames, progress: Progress) -> Array:
        """Return the n × d inputs of the model's classifier, with NaN for an unreadable row."""
        matrix = self._read_matrix_file(paths)
        if matrix is not None:
            return _infer(self.model.network, matrix, "embed").numpy()
        table = self.read(paths, frames)
        usable, _, inputs = self._encode(table, progress, ())
        features = _infer(self.model.network, inputs, "embed").numpy()
        embedded = np.full((len(table), features.shape[1]), np.nan, features.dtype)
        embedded[usable.positions] = features
        return embedded

    def read(self, paths: list[str], frames: Frames) -> Table:
        """Read rows as the training files were read, without encoding them."""
        known_columns = self.spec.layout or [getattr(self.spec.encoder, "column", "")]
        return read_table(paths, "FILE", known_columns, frames, self.spec.reading, for_model=True)

    def scores(
        self, table: Table, progress: Progress, unused: Collection[str] = ()
    ) -> tuple[Table, Features, Tensor]:
        """Return the rows that can be read, their features, and their n × C calibrated logits.

        A row of a known site has that site's offsets added.
        A model of a plain matrix takes all columns but the ``unused``.
        """
        usable, named, features = self._encode(table, progress, unused)
        scores = self._logits(features)
        if self.spec.site_offsets:
            scores += torch.from_numpy(offsets_of_new_rows(named, self.spec))
        return usable, features, scores

    def _read_matrix_file(self, paths: list[str]) -> Features | None:
        """Return the scaled rows of a single .mat or .npz file, if the model takes a matrix."""
        encoder = self.spec.encoder
        reader = {".mat": mat_features, ".npz": npz_features}.get(Path(paths[0]).suffix.lower())
        if not (reader and isinstance(encoder, MatrixEncoder) and len(paths) == 1):
            return None
        return _scale_matrix(reader(existing_file(paths[0], "FILE"), encoder.width), encoder)

    def _encode(
        self, table: Table, progress: Progress, unused: Collection[str]
    ) -> tuple[Table, Table, Features]:
        """Return the rows that can be read, the same with training's names, and their features."""
        encoder = self.spec.encoder
        if self._frozen and isinstance(encoder, ImageEncoder | TableEncoder):
            self._frozen.progress = progress
            self._frozen.expect(len(table) * encoder.passes())
        if isinstance(encoder, ImageEncoder):
            usable, features = self._encode_images(table, encoder)
            table = usable
        elif isinstance(encoder, TableEncoder):
            usable = table
            table = self._with_column_names(self._without_added_labels(table, unused), encoder)
            features = self._encode_columns(table, encoder)
        elif isinstance(encoder, TensorEncoder):
            usable = table
            features = self._encode_tensors(self._without_added_labels(table, unused), encoder)
        else:
            usable = table
            features = _scale_matrix(_table_as_matrix(table, encoder.width, unused), encoder)
        return usable, table, features

    @cached_property
    def _frozen(self) -> FrozenEncoder | None:
        spec = self.spec.backbone
        if spec is None:
            return None
        frozen = FrozenEncoder(spec.name, self._device, spec.revision, pooling=spec.pooling)
        part = frozen.difference(spec)
        if part:
            raise InputError(f"The {part} of {spec.name} have changed since the model was trained.")
        frozen.resolution = spec.resolution
        return frozen

    def _encode_images(self, table: Table, encoder: ImageEncoder) -> tuple[Table, Features]:
        named = [encoder.column] if encoder.column in table.columns else table.columns
        with discard_notes():  # that other columns are left out is no news after training
            column = find_image_column(table, named)
        if not column:
            raise InputError(f"The model needs images, but {table.source} holds or names none.")
        usable, _ = readable_rows(table, column)
        encoder = encoder.model_copy(update={"column": column})
        return usable, encoder.encode(usable, self._frozen)

    def _without_added_labels(self, table: Table, unused: Collection[str]) -> Table:
        """Take the labels off an array that came with them, as its columns go by their order."""
        array = table.without(unused)
        return array if array.has_placeholder_names(self.spec.layout) else table

    def _with_column_names(self, table: Table, encoder: TableEncoder) -> Table:
        """Give the columns of an array, or of a file without a header, their names in training."""
        used = [column.name for column in encoder.columns]
        if len(encoder.vectors) == 1:
            ((vector_column, length),) = encoder.vectors.items()
            if _holds_bare_vectors(table, length, self.spec.layout):
                names = part_names(vector_column, length)
                frame = table.frame.set_axis(names, axis=1)
                return replace(table, frame=frame, parts_of_vectors=frozenset(names))
        table = table.named_like(self.spec.layout, self.spec.unused, used)
        if self.spec.site is None:
            return table
        # A deployed site's rows may be spelled as its own files are, and lack what those lack.
        names = spelled_like(table.header, self.spec.layout)
        absent = [name for name in self.spec.absent_columns if name not in names]
        return table.laid_out(names + absent)

    def _encode_columns(self, table: Table, encoder: TableEncoder) -> Features:
        table = with_parts(table, encoder.vectors)
        add_notes(new_row_notes(table, encoder))
        features = encoder.encode(table, self._frozen)
        _note_unreadable_cells(table, encoder)
        return features

    def _encode_tensors(self, table: Table, encoder: TensorEncoder) -> Features:
        if encoder.columns and not all(part.tensors for part in table.parts):
            used = [column.name for column in encoder.columns]
            table = table.named_like(self.spec.layout, self.spec.unused, used)
        return encoder.encode(table)

    def _logits(self, features: Features) -> Tensor:
        """Return the n × C scores, divided by the model's temperature."""
        if self.spec.graph:
            add_note("The model was trained on a graph. Without edges it is less accurate.")
        scores = _infer(self.model, features).double() / self.spec.temperature
        count = int(scores.isnan().any(1).sum())
        if count:
            raise InputError(f"The network gives NaN for {count:,} rows. Do they hold NaN?")
        return scores


def _holds_bare_vectors(table: Table, length: int, layout: list[str]) -> bool:
    """Say whether a table's rows are vectors of this length, with a number in each column.

    An array's rows are. Another table without names may have training's columns, ``layout``, so
    its rows are taken for vectors only if it has too many columns for that.
    """
    if table.columns == matrix_columns(length):
        return True
    lacks_names = not table.has_header or table.has_placeholder_names(layout)
    return lacks_names and len(table.columns) == length and length > len(layout)


def _infer(module: nn.Module, features: Features, method: str = "forward") -> Tensor:
    rows = features if isinstance(features, LazyRows) else torch.from_numpy(features)
    with repeatable():
        return infer(module, rows, method)


def read_weights(folder: Path, sha256: str | None) -> Tensors:
    """Return the tensors of a folder's model.safetensors, which must have any given hash."""
    path = folder / "model.safetensors"
    content = path.read_bytes()
    if sha256 and hashlib.sha256(content).hexdigest() != sha256:
        raise InputError(f"{path} is damaged or replaced: it does not have the run's model_sha256.")
    return safetensors.torch.load(content)


def _with_factory(architecture: Architecture, factory: str | None) -> Architecture:
    """Replace the stored name of a user's network with the factory that the user gives."""
    stored = architecture.name
    if not is_reference(stored):
        if factory:
            raise InputError(f"The model is fedsift's {stored}, and takes no network of yours.")
        return architecture
    if not is_reference(factory):
        raise InputError(
            f"The model's network comes from {stored}, and loading it runs that code. If you trust "
            f"it, give --model {stored}, or in Python fedsift.load(folder, model=the_function)."
        )
    return replace(architecture, name=str(factory))


def _note_unreadable_cells(table: Table, encoder: TableEncoder) -> None:
    """Note the cells that hold no number or date, in the columns that did so in training."""
    for column in encoder.columns:
        name = table.named(column.name, "FILE")
        if column.kind == "number":
            _, is_unreadable = table.numbers(name)
        elif column.kind == "date":
            cells = table.cells(name)
            is_unreadable = np.isnan(as_days(cells, column.day_first)) & (as_names(cells) != "")
        else:
            continue
        count = int(is_unreadable.sum())
        if count:
            add_note(f"In {name!r}, {count:,} cell(s) are not {column.kind}s: read as missing.")


def _scale_matrix(matrix: Features, encoder: MatrixEncoder) -> Features:
    """Scale a matrix as in training, and note the columns in which most values are clipped."""
    features = encoder.scaled(matrix)
    if encoder.columns:
        clipped_shares = (np.abs(features) >= CLIP).mean(0)
        far = [encoder.columns[place].name for place in np.flatnonzero(clipped_shares > 0.5)]
        if far:
            add_note(f"Check {some(far)}: far from the training rows.")
    return features


def _table_as_matrix(table: Table, width: int, unused: Collection[str]) -> Features:
    columns = [name for name in table.columns if name not in unused]
    if len(columns) != width:
        raise InputError(f"The model needs {width} columns; {table.source} has {len(columns)}.")
    matrix = np.column_stack([table.numbers(name)[0] for name in columns])
    arrays = NamedArrays(
        Path(table.source), ["rows"], lambda _: matrix
    )  # checks it like a file's matrix
    return arrays.features("rows", len(table))
