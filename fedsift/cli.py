"""The ``fedsift`` command. Each subcommand parses its arguments and calls `fedsift.api`.

A command imports what it needs when it is called, so that ``--help`` and a refusal of bad settings
do not wait for PyTorch. A command's docstring is its help text.
"""

import atexit
import gc
import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from fedsift.config.user_code import traceback_of
from fedsift.core.errors import BAD_INPUT_STATUS, InputError, RunError
from fedsift.core.process import as_command
from fedsift.deploy.commands.main import app as deploy_app
from fedsift.deploy.commands.options import LabelOption, ResumeOption

app = typer.Typer(
    help="Train one model across sites with imperfect labels, and find the labels to fix.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(deploy_app, name="deploy")

RunArgument = Annotated[str, typer.Argument(metavar="DIR", help="A finished run.")]
ModelOption = Annotated[
    str | None,
    typer.Option(metavar="MODULE:FUNCTION", help="For a network of your own: what builds it."),
]
DeviceOption = Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="Where the model runs.")]
OutOption = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="The run folder; by default a new one under runs/."),
]


@app.command("run")
def run_command(
    settings: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONFIG.toml] [KEY=VALUE ...]", help="`fedsift list` has the keys."
        ),
    ] = None,
    out: OutOption = None,
    resume: ResumeOption = False,
) -> None:
    """Train a model and audit each site's labels. With no settings, run the demo."""
    from fedsift.api import run

    with _explain_interrupt():
        run(*settings or [], out=out, resume=resume, progress=True)


@app.command("audit")
def audit_command(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE... [KEY=VALUE ...]",
            help="Tables or folders of images. Each is a site; a single one is split at random.",
        ),
    ],
    label: LabelOption = None,
    site: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column that names each row's site.")
    ] = None,
    out: OutOption = None,
    resume: ResumeOption = False,
) -> None:
    """Train on your own files, and list each site's suspect labels."""
    from fedsift.api import audit

    with _explain_interrupt():
        audit(*words, label=label, site=site, out=out, resume=resume, progress=True)


@app.command("review")
def review_command(
    folder: Annotated[
        str, typer.Argument(metavar="DIR", help="A finished run, or a deployed site's folder.")
    ],
    site: Annotated[str | None, typer.Option(metavar="NAME", help="Only this site's rows.")] = None,
    port: Annotated[int, typer.Option(metavar="NUMBER", help="By default, any free one.")] = 0,
    update: Annotated[
        bool,
        typer.Option(
            "--update",
            help="Serve no page. Bring the files and reports up to date with the decisions.",
        ),
    ] = False,
) -> None:
    """Decide on suspect labels in a browser, and let the audit learn from that."""
    from fedsift.api import review

    review(folder, site, port=port, update=update)
    if update:
        print(f"The files and reports in {folder} are up to date with its decisions.")


@app.command("predict")
def predict_command(
    folder: RunArgument,
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A table, an image, or a folder of images.")
    ],
    out: Annotated[
        str | None,
        typer.Option(metavar="PREDICTIONS.csv", help="Where to write; by default, to the screen."),
    ] = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add a column p_CLASS for each class.")
    ] = False,
    threshold: Annotated[
        list[str] | None,
        typer.Option(metavar="CLASS=P", help="Predict this class from this probability."),
    ] = None,
    model: ModelOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Give each row a class and a confidence."""
    from fedsift.api import load
    from fedsift.store.out_file import PREDICTIONS, check_target, write_table

    finished_run = load(folder, model=model, device=device)
    target = check_target(out, file, PREDICTIONS) if out else None
    thresholds = _parse_thresholds(threshold or [])
    predictions = finished_run.predict(
        file, progress=bool(out), probabilities=probabilities, threshold=thresholds
    )
    for note in predictions.attrs["notes"]:
        print(f"Note: {note}", file=sys.stderr)
    write_table(target, predictions)


@app.command("export")
def export_command(
    folder: RunArgument,
    out: Annotated[str, typer.Option(metavar="MODEL.onnx", help="Where to write.")],
    model: ModelOption = None,
) -> None:
    """Write the model with its encoding of columns as ONNX, to run without fedsift."""
    from fedsift.api import load

    finished_run = load(folder, model=model, device="cpu")
    for note in finished_run.export(out):
        print(note)
    print(f"Wrote {out}.")


@app.command("check")
def check_command(
    folder: RunArgument,
    file: Annotated[str, typer.Argument(metavar="FILE", help="A table, or folders of images.")],
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="By default, the run's.")
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="AUDIT.csv", help="Where to write; by default, to the screen."),
    ] = None,
    model: ModelOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Audit new labelled rows against a finished run, without training."""
    from fedsift.api import load
    from fedsift.reports.summary import check_lines
    from fedsift.store.out_file import AUDIT, check_target, write_table

    finished_run = load(folder, model=model, device=device)
    target = check_target(out, file, AUDIT) if out else None
    audit = finished_run.check(file, label, progress=bool(out))
    write_table(target, audit)
    summary = check_lines(audit["action"].tolist(), **audit.attrs)
    print(*summary, sep="\n", file=sys.stderr)


@app.command("sweep")
def sweep_command(
    plan: Annotated[str, typer.Argument(metavar="SWEEP.toml")],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE ...]", help="Settings that hold for every cell."),
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="The sweep folder; by default runs/SWEEP.")
    ] = None,
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="An existing Ray cluster, or auto.")
    ] = None,
    shard: Annotated[
        str | None,
        typer.Option(metavar="I/N", help="Run part I of N, from 1. The parts share one folder."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and list the cells, and run none.")
    ] = False,
) -> None:
    """Compare methods over a grid of settings. Running it again computes only what is missing."""
    from fedsift.api import sweep

    runs = sweep(
        plan, *settings or [], out=out, address=address, shard=shard, dry_run=dry_run, progress=True
    )
    if dry_run:
        return
    failed = runs["error"].count()
    if failed:
        raise RunError(f"{failed} of {len(runs)} cells failed. Running it again retries them.")


@app.command("report")
def report_command(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A sweep, a run, or a site's run.")],
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="Add a sweep's tables of this metric.")
    ] = None,
) -> None:
    """Rebuild a folder's report, and a sweep's tables and figures."""
    site_page = Path(folder, "audit.html").expanduser().absolute()
    if site_page.exists() and not metric:  # a site's report is its page, which follows its review
        from fedsift.api import review

        if site_page.with_name("review.safetensors").exists():
            review(folder, update=True)
        print(site_page)
        return

    from fedsift.sweeps.output.write import rebuild

    print(rebuild(folder, metric))


@app.command("list")
def list_command() -> None:
    """Show the strategies, trainers, models, data sets and keys."""
    from fedsift.console.listing import show_listing

    show_listing()


def _parse_thresholds(options: list[str]) -> dict[str, float]:
    """Read each CLASS=P. A class's name may itself contain an equals sign."""
    thresholds = {}
    for option in options:
        try:
            name, probability = option.rsplit("=", 1)
            thresholds[name] = float(probability)
        except ValueError:
            raise InputError("--threshold: expected CLASS=P, such as sick=0.2.") from None
    return thresholds


@contextmanager
def _explain_interrupt() -> Iterator[None]:
    """At Ctrl-C, print the interrupt's notes, which say how to resume. Typer would be silent."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        notes = getattr(interrupt, "__notes__", ["Stopped before the run began."])
        print(*notes, file=sys.stderr)
        raise


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Show fedsift's warnings as one line. Any other keeps the place in the code that gave it."""
    with_location = warnings.formatwarning

    def format_warning(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        line: str | None = None,
    ) -> str:
        if category is UserWarning and Path(filename).is_relative_to(Path(__file__).parent):
            return f"Warning: {message}\n"
        return with_location(message, category, filename, lineno, line)

    warnings.formatwarning = format_warning
    try:
        yield
    finally:
        warnings.formatwarning = with_location


def main() -> None:
    """Run the command. Bad input ends it with status 2, and a run that fails with status 1."""
    # Otherwise the exit would take half a second, to collect objects that are about to vanish.
    atexit.register(gc.freeze)
    # Otherwise the plain help has rich's escapes, as in \[required].
    typer.core.HAS_RICH = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The name of a site or a class may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")

    try:
        with as_command(), _plain_warnings():
            app(prog_name="fedsift")
    except (InputError, RunError, OSError) as error:
        # An OSError from the user's own code is shown with the lines that raised it.
        user_traceback = traceback_of(error) if isinstance(error, OSError) else ""
        print(f"Error: {user_traceback or error}", file=sys.stderr)
        sys.exit(BAD_INPUT_STATUS if isinstance(error, InputError) else 1)
