"""The functions that ``import fedsift`` offers, and `Run`."""

import gc
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsift.config.implied import with_audit_defaults
from fedsift.config.parse import parse
from fedsift.config.sources import Source, gather, is_setting
from fedsift.core.errors import InputError
from fedsift.core.notes import collect_notes, discard_notes
from fedsift.core.optional import require
from fedsift.core.process import default_numpy_errors, sigterm_interrupts
from fedsift.data.readers.python_objects import Inputs
from fedsift.store.claim import choose_run_folder, pop_resume, with_stored_settings
from fedsift.store.result_file import read_result_or_blank

if TYPE_CHECKING:
    import pandas as pd
    from numpy.typing import NDArray

    from fedsift.models.inference.predictions import Predictions
    from fedsift.models.inference.predictor import Predictor

Folder = str | os.PathLike[str]
OnRound = Callable[[dict[str, Any]], object]


@contextmanager
def _isolated() -> Iterator[None]:
    """Keep the caller's settings of PyTorch and NumPy from the results, and restore them after."""
    from fedsift.models.device import repeatable

    with repeatable():
        yield


@contextmanager
def _isolated_without_torch() -> Iterator[None]:
    """Act as `_isolated`, but do not import PyTorch, for which a refusal should not wait."""
    with _isolated() if "torch" in sys.modules else default_numpy_errors():
        yield


@sigterm_interrupts()
@_isolated_without_torch()
def run(
    *sources: Source,
    out: Folder | None = None,
    resume: bool = False,
    progress: bool = False,
    on_round: OnRound | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train a model across sites and audit their labels. With no arguments, run the demo.

    Args:
        sources: TOML files, ``"key=value"`` words and mappings, whose keys may be dotted or
            nested. A later source wins. ``data.path`` and ``data.test`` take whatever `audit`
            takes as tables.
        out: The run folder, which must not hold a run. By default, a new one under ``runs/``.
        resume: Go on with the run in ``out``, if there is one. Its settings need not be repeated.
        progress: Show the live progress and the closing summary.
        on_round: Is called with each round's line of metrics.jsonl, as a dict.
        settings: More keys, such as ``rounds=10`` or ``sites={"count": 4}``. They win over all.

    Returns:
        The content of result.json, with the run folder's path under ``"out"``.

    Raises:
        InputError: A setting or a file is wrong. Nothing has been written.
        RunError: Training could not go on.
    """
    started = time.monotonic()
    user_settings = gather(*sources, settings)
    out_setting = user_settings.pop("out", None)
    if out_setting and not out:
        out = str(out_setting)
    resume = pop_resume(user_settings) or resume
    folder = choose_run_folder(out or None, resume)
    inputs = Inputs()
    config = parse(with_stored_settings(folder, inputs.taken_from(user_settings)))

    table_and_notes = None
    if config.data.is_table() and not config.data.is_deployed():
        with _fast_import("fedsift.data.readers.any_table"):
            from fedsift.data.readers.any_table import read_rows

        with collect_notes() as notes:  # read first, so that a bad file is refused at once
            table_and_notes = read_rows(config.data, inputs.frames), notes

    # These load torch and Flower, which `import fedsift` and a refusal should not wait for.
    with _fast_import("fedsift.engines.launch"):
        from fedsift.console.progress import show_progress
        from fedsift.engines.launch import launch
        from fedsift.sim.simulation import simulate

    resume_hint = _explain_how_to_resume(folder, bool(inputs.frames))
    with _isolated(), resume_hint, show_progress(folder, progress) as watcher:
        watcher.on_round = on_round
        simulation = simulate(config, inputs.frames, watcher.features_made, table_and_notes)
        del table_and_notes  # so that the cells are not held while the sites train
        launch(simulation, folder, watcher, started, resume)
    if resume and any(folder.glob("sites/*/review.safetensors")):
        review(folder, update=True)  # somebody may have decided while the run was stopped
    return load(folder).result | {"out": str(folder)}


def audit(
    *tables: Any,
    label: Any = None,
    site: Any = None,
    out: Folder | None = None,
    resume: bool = False,
    progress: bool = False,
    on_round: OnRound | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train on your own data, and audit every row's label. Otherwise this is `run`.

    The strategy is sift, or fedcova-plus for images without a frozen encoder.

    Args:
        tables: Paths, data frames or arrays, a list of them, or a mapping from site names to
            data frames or arrays. Each is a site, unless ``site`` is given; a single one is
            split at random. ``"key=value"`` words and TOML files among them are settings.
        label: The column to train on, by its name or its number from 1, or the labels
            themselves. Folders of images need none.
        site: The column that names each row's site, or the names themselves.
        out: The run folder, as for `run`.
        resume: Go on with the run in ``out``, if there is one.
        progress: Show the live progress and the closing summary.
        on_round: Is called with each round's line of metrics.jsonl, as a dict.
        settings: More keys, as for `run`.
    """
    sources = [table for table in tables if is_setting(table)]
    rows = [table for table in tables if not is_setting(table)]
    run_settings = with_audit_defaults(gather(*sources, settings))
    data: Any = rows or None
    if len(rows) == 1:
        data = rows[0]
    for key, value in [("data.path", data), ("data.label", label), ("data.site", site)]:
        if value is not None:
            run_settings[key] = value
    if "data.path" not in run_settings:
        raise InputError("There is nothing to audit: give one or more tables.")
    return run(run_settings, out=out, resume=resume, progress=progress, on_round=on_round)


@sigterm_interrupts()
@_isolated_without_torch()
def sweep(
    plan: Source,
    *overrides: Source,
    out: Folder | None = None,
    address: str | None = None,
    shard: str | tuple[int, int] | None = None,
    dry_run: bool = False,
    progress: bool = False,
    on_round: OnRound | None = None,
    **settings: Any,
) -> "pd.DataFrame":
    """Run the cells of a sweep that its folder lacks, and write its tables, figures and report.

    Args:
        plan: A sweep file, or a mapping with the same parts, such as ``base``, ``grid``,
            ``variants``, ``seeds`` and ``tune``.
        overrides: Settings as `run` takes them, which hold for every cell.
        out: The sweep folder. By default, one under ``runs/`` with the name of the sweep file.
        address: An existing Ray cluster, as ``ray.init`` takes it.
        shard: ``"I/N"`` or ``(I, N)``, to run only the I-th of N parts, counted from 1. The parts
            may run at the same time in the same folder, and the last to end writes the tables.
        dry_run: Only check the cells, and return each with its ``status``.
        progress: Show each cell as it ends, the time left, and the closing table.
        on_round: When a cell ends, is called with each of its rounds' metrics, beside its
            ``method``, ``condition`` and ``seed``. It is not called for the trials of tuning.
        settings: More keys, which hold for every cell.

    Returns:
        The rows of results.csv, with the folder's path under ``attrs["out"]``. A cell that
        failed has its message under ``error``, and gives a warning. A shard returns its own rows.

    Raises:
        InputError: A cell's setting or file is wrong. No cell has been started.
        RunError: The cluster could not be used.
    """
    from fedsift.sweeps.plan import read_plan
    from fedsift.sweeps.runner import list_cells, run_sweep

    planned = read_plan(plan, *overrides, settings, out=out, shard=shard)
    if dry_run:
        return list_cells(planned, address, progress)
    return run_sweep(planned, address, progress, on_round)


@sigterm_interrupts()
@default_numpy_errors()
def review(folder: Folder, site: str | None = None, *, port: int = 0, update: bool = False) -> None:
    """Print the address of a run's review page, and serve it on this machine until interrupted.

    The run's files and reports follow each decision, and are all up to date when this returns.

    Args:
        folder: A finished run, or a deployed site's folder.
        site: Only this site's rows.
        port: By default, any free one.
        update: Serve no page. Only bring the files and reports up to date with the decisions, such
            as those that were made in a spreadsheet.

    Raises:
        InputError: The folder holds no audit of tables or images, a decision in it cannot be
            applied, or the port is taken.
        RunError: A file cannot be written. The decisions are safe.
    """
    from fedsift.reviewing.review import Review

    opened = Review(Path(folder).expanduser(), site)
    if update:
        opened.close()
        return

    from fedsift.reviewing.server import serve

    with opened:
        serve(opened, port)


def load(
    folder: Folder, *, model: str | Callable[..., Any] | None = None, device: str = "auto"
) -> "Run":
    """Open a finished run, a deployed site's part in one, or a model that a site has adapted.

    Args:
        folder: The run's folder, a deployed site's ``runs/NAME``, or the adapted model's folder.
        model: For a network of your own, its factory or ``"package.module:function"``. Without
            it, such a model cannot be used, as code that only a folder names is never imported.
        device: Where the model predicts: ``"auto"``, ``"cpu"`` or ``"cuda"``.

    Raises:
        InputError: The folder holds none, or one that this version cannot read.
    """
    path = Path(folder).expanduser().absolute()
    factory = Inputs().named({"model.name": model})["model.name"]
    return Run(path, read_result_or_blank(path, folder), factory, device)


class Run:
    """A finished run, as `load` returns it. ``result`` is the content of result.json."""

    def __init__(
        self, folder: Path, result: dict[str, Any], factory: str | None = None, device: str = "auto"
    ) -> None:
        self._folder = folder
        self._factory = factory
        self._device = device
        self.result = result

    @_isolated()
    def predict(
        self,
        rows: Any,
        *,
        progress: bool = False,
        probabilities: bool = False,
        threshold: Mapping[Any, float] | None = None,
        keep_index: bool = False,
    ) -> "pd.DataFrame":
        """Return ``row``, ``predicted`` and ``confidence`` for a path, data frame or array.

        ``attrs["notes"]`` of the result says what was inferred, skipped, or unlike training.

        Args:
            rows: The rows to predict.
            progress: Show the progress of a frozen encoder.
            probabilities: Add a column ``p_<class>`` for each class.
            threshold: By class, the probability from which it is predicted.
            keep_index: Give the result a data frame's own index, in place of one from 0.
        """
        predictions, notes = self._predictions(rows, progress)
        table = predictions.table(threshold or {}, probabilities)
        index = _index_of(rows)
        if index is not None and keep_index:
            table = table.set_axis(index)
        elif index is not None and not index.equals(table.index):
            notes.append("The result is numbered from 0. keep_index=True keeps the frame's index.")
        table.attrs["notes"] = notes
        return table

    @_isolated()
    def predict_proba(self, rows: Any, *, progress: bool = False) -> "pd.DataFrame":
        """Return the probabilities, with a column for each class and a data frame's own index."""
        import pandas as pd

        predictions, notes = self._predictions(rows, progress)
        table = pd.DataFrame(predictions.probabilities, _index_of(rows), predictions.classes)
        table.attrs["notes"] = notes
        return table

    @_isolated()
    def embed(self, rows: Any, *, progress: bool = False) -> "NDArray[Any]":
        """Return the model's n × d features of a path, data frame or array.

        They are the inputs of its last linear layer, or its outputs if it has none. Under FedCova,
        they are the features of unit length. A row whose image cannot be read is all NaN.
        """
        from fedsift.console.progress import show_progress

        inputs = Inputs()
        paths = inputs.paths_for(rows)
        with discard_notes(), show_progress(self._folder, progress) as watcher:
            return self._predictor.embed(paths, inputs.frames, watcher.features_made)

    @_isolated()
    def export(self, out: Folder) -> list[str]:
        """Write the model, with its encoding of columns, as ONNX. Return notes on its inputs.

        Raises:
            InputError: ONNX cannot cover an input, ``out`` is some other file, or fedsift was
                installed without its extra ``onnx``.
        """
        require("Exporting", "onnx", "onnxscript")
        from fedsift.models.inference.export import to_onnx
        from fedsift.store.out_file import write_onnx

        content, notes = to_onnx(self._predictor.spec, self._predictor.model)
        write_onnx(out, content)
        return notes

    @_isolated()
    def check(self, rows: Any, label: Any = None, *, progress: bool = False) -> "pd.DataFrame":
        """Audit new labelled rows without training. Return audit.csv's columns, most suspect first.

        ``rows`` and ``label`` are as `audit` takes them; the label's column is by default the
        run's. The result has ``attrs["notes"]``, and ``attrs["noise"]`` as in result.json.
        """
        from fedsift.console.progress import show_progress
        from fedsift.reviewing.check import check
        from fedsift.store.audit_table import with_numbers

        inputs = Inputs()
        predictor = self._predictor
        settings = inputs.taken_from({"data.path": rows, "data.label": label})
        with collect_notes() as notes:
            table = predictor.read(settings["data.path"], inputs.frames)
            with show_progress(self._folder, progress) as watcher:
                cells, noise = check(
                    self._folder,
                    self.result,
                    predictor,
                    table,
                    settings["data.label"],
                    watcher.features_made,
                )
        audited = with_numbers(cells)
        audited.attrs.update(notes=notes, noise=noise)
        return audited

    def audits(self) -> "pd.DataFrame":
        """Return the sites' audit files as one table with a ``site`` column, most suspect first."""
        import pandas as pd

        from fedsift.data.decisions.audit_cells import saved_copies
        from fedsift.store.audit_file import read_audit

        tables = []
        for site in self.result["sites"]:
            if "folder" not in site:  # a deployed site keeps its audit
                continue
            path = self._folder / site["folder"] / "audit.csv"
            if saved_copies(path):
                tables.append(read_audit(path).assign(site=site["name"]))
        if not tables:
            raise InputError(f"{self._folder} holds no audit files.")
        table = pd.concat(tables)
        if "id" in table:  # ``site`` goes before it, so that its position is the same without ids
            table.insert(table.columns.get_loc("id"), "site", table.pop("site"))
        return table.sort_values("suspicion", ascending=False, ignore_index=True, kind="stable")

    @default_numpy_errors()
    def corrected(self, only_decisions: bool = False) -> "pd.DataFrame":
        """Return the audited rows of all sites in the source's order, with their labels corrected.

        Decisions count as they stand now, and a dropped row is left out. Every other cell
        is as it came: a data frame's columns have their names and dtypes, and a CSV file's are
        text. The index is each row's position in the source, counted through all of its tables.
        ``attrs["notes"]`` says if the source has rows that were not audited.

        Args:
            only_decisions: Apply only what a person has decided, and not the audit's own
                ``relabel`` and ``fill``.

        Raises:
            InputError: The folder holds no rows of your own, or a decision cannot be applied.
        """
        from fedsift.reviewing.review import read_corrected

        if any("folder" not in site for site in self.result["sites"]):
            raise InputError(
                f"{self._folder} holds no rows, as those of a deployment stay at their sites. Each "
                "site has its own corrected.csv."
            )
        if self.result.get("reviewable") is False:
            raise InputError(
                f"{self._folder} holds no rows of your own to correct: the run read no table or "
                "folder of images. audits() has the suggested label of each row."
            )
        return read_corrected(self._folder, only_decisions).frame()

    def _predictions(self, rows: Any, progress: bool) -> tuple["Predictions", list[str]]:
        from fedsift.console.progress import show_progress

        inputs = Inputs()
        paths = inputs.paths_for(rows)
        with collect_notes() as notes, show_progress(self._folder, progress) as watcher:
            predictions = self._predictor.predict(paths, inputs.frames, watcher.features_made)
        return predictions, notes

    @cached_property
    def _predictor(self) -> "Predictor":
        from fedsift.models.inference.predictor import Predictor

        if "site" in self.result and not (self._folder / "model.json").exists():
            raise InputError(
                f"{self._folder} holds no model. A site gets it at the end of the run. If this one "
                "was away then, or an earlier fedsift made the run, keep the site running and have "
                "the server resume the finished run: fedsift deploy up DIR --run NAME --resume."
            )
        return Predictor(self._folder, self._factory, self._device, self.result.get("model_sha256"))


@contextmanager
def _explain_how_to_resume(folder: Path, from_python: bool) -> Iterator[None]:
    """Have Ctrl-C say how to go on, once there is a run to go on with."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        how = f"fedsift run --out {shlex.quote(str(folder))} --resume"
        if from_python:
            how = f"make the same call with out={str(folder)!r} and resume=True"
        if (folder / "config.toml").exists():
            interrupt.add_note(f"Stopped. To go on from the last checkpoint: {how}")
        raise


@contextmanager
def _fast_import(module: str) -> Iterator[None]:
    """Hold off the garbage collector, which would take a third of the time and find nothing.

    That is done only for the first import. Freezing resets the collector's counts, so that in a
    loop of short runs it would never come to free the earlier ones.
    """
    caller_manages_gc = not gc.isenabled() or gc.get_freeze_count() > 0
    with ExitStack() as stack:
        if module not in sys.modules and not caller_manages_gc:
            gc.disable()
            # These run in reverse order. Freezing and unfreezing marks the new objects as old.
            stack.callback(gc.enable)
            stack.callback(gc.unfreeze)
            stack.callback(gc.freeze)
        yield


def _index_of(rows: Any) -> "pd.Index | None":
    import pandas as pd

    return rows.index if isinstance(rows, pd.DataFrame) else None
