"""What the papers in this folder share: their arguments, their data files and their outputs.

A paper is a script that defines `sweeps`, which returns its sweeps by name, and hands it to `main`.
If it has figures that no sweep draws, it also hands over a function that makes them:

    def sweeps(paper: Paper) -> dict[str, Sweep]:
        base = paper.built_in("fashion-mnist") | {"rounds": paper.by_size(small=10, full=100)}
        return {"noise": {"base": base, "grid": {"noise.rate": [0.2, 0.4]}}}

    def finish(paper: Paper, results: dict[str, pd.DataFrame]) -> None:
        paper.save(draw_features(results["noise"]), "features")

    if __name__ == "__main__":
        main(sweeps, finish)

In place of a sweep, `sweeps` may give a function that makes it from the `Paper`. That is called
only if the sweep is to run, so the others can do without its data files.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
from matplotlib.figure import Figure

import fedsift

USAGE = """\
Arguments:
  size=full   Run the paper's own size. The default, small, is for two cores.
  data=DIR    The folder that holds the data, at any depth. Missing files are downloaded into it.
  out=DIR     Where the results go, by default runs/PAPER-SIZE. The same command resumes there.
  only=A,B    Run only the sweeps of these names.
  shard=I/N   Run the I-th of N parts of each sweep. A last call without it makes all the figures.
  --dry-run   Check every run and list it, but train, download and write nothing.
  KEY=VALUE   Any other setting holds for every run, such as seeds=2, workers=1 or device=cuda.
"""
SIZES = ("small", "full")

Sweep = dict[str, Any]
"""The parts of a sweep file, as `fedsift.sweep` takes them."""

T = TypeVar("T")


@dataclass(frozen=True)
class DataFile:
    """A file of data that is not built into fedsift.

    Attributes:
        name: Its name in the data folder.
        source: The address from which it is downloaded. Without ``sha256``, a sentence that tells
            the user how to get it.
        sha256: The digest that a download must have.
    """

    name: str
    source: str
    sha256: str = ""


@dataclass(frozen=True)
class Paper:
    """How the user has asked for a paper to be run. `USAGE` describes the attributes."""

    out: Path
    size: str = "small"
    data: Path | None = None
    only: tuple[str, ...] = ()
    dry_run: bool = False
    overrides: tuple[str, ...] = ()
    shard: str | None = None

    def by_size(self, small: T, full: T) -> T:
        """Return the value for the size that was asked for."""
        return full if self.size == "full" else small

    def built_in(self, name: str) -> dict[str, Any]:
        """Return the settings for a built-in data set.

        It is read from ``DIR/NAME`` if ``data=DIR`` has such a folder. Otherwise fedsift finds it,
        downloads it, or says where to get it. ``data.name`` on the command line replaces ``name``.
        """
        overrides = dict(override.split("=", 1) for override in self.overrides)
        name = overrides.get("data.name", name)
        settings: dict[str, Any] = {"data.name": name, "data.download": True}
        if self.data and (self.data / name).is_dir():
            settings["data.path"] = str(self.data / name)
        return settings

    def file(self, file: DataFile) -> str:
        """Return the path of a data file, after downloading it if it is missing.

        Raises:
            InputError: It is missing, and cannot be downloaded. The message says how to get it.
        """
        folder = self.data or Path("data").absolute()
        matches = sorted(folder.rglob(file.name))
        if matches:
            return str(matches[0])

        path = folder / file.name
        if not file.sha256:
            raise fedsift.InputError(f"{path} is missing. {file.source}")
        advice = f"Save {file.source} under that name, or give data=DIR."
        if self.dry_run:
            raise fedsift.InputError(f"{path} is missing, and a dry run fetches nothing. {advice}")

        from torch.hub import download_url_to_file  # which is slow to import

        print(f"Downloading {file.source}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            download_url_to_file(file.source, str(path), hash_prefix=file.sha256, progress=False)
        except (OSError, RuntimeError) as error:
            raise fedsift.InputError(f"Could not download {path} ({error}). {advice}") from None
        return str(path)

    def save(self, figure: Figure, name: str) -> None:
        """Write a figure to ``figures/NAME.pdf`` and ``.png`` in the paper's folder."""
        folder = self.out / "figures"
        folder.mkdir(parents=True, exist_ok=True)
        figure.savefig(folder / f"{name}.pdf", bbox_inches="tight")
        figure.savefig(folder / f"{name}.png", bbox_inches="tight", dpi=200)
        print(f"Figure  {folder / name}.pdf")


MakeSweep = Callable[[Paper], Sweep]
Sweeps = Callable[[Paper], Mapping[str, Sweep | MakeSweep]]
Finish = Callable[[Paper, dict[str, pd.DataFrame]], None]


def parse_arguments(name: str, arguments: Sequence[str]) -> Paper:
    """Read the command line of the paper called ``name``."""
    options = {"size": "small", "data": "", "out": "", "only": "", "shard": ""}
    overrides = []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if argument == "--dry-run":
            continue
        if not equals:
            raise fedsift.InputError(f"{argument!r} is not KEY=VALUE.\n{USAGE}")
        if key in options:
            options[key] = value
        else:
            overrides.append(argument)

    size = options["size"]
    if size not in SIZES:
        raise fedsift.InputError(f"size must be {' or '.join(SIZES)}, not {size!r}.")
    return Paper(
        out=Path(options["out"] or f"runs/{name}-{size}").expanduser().absolute(),
        size=size,
        data=Path(options["data"]).expanduser().absolute() if options["data"] else None,
        only=tuple(filter(None, options["only"].split(","))),
        dry_run="--dry-run" in arguments,
        overrides=tuple(overrides),
        shard=options["shard"] or None,
    )


def chosen_sweeps(paper: Paper, sweeps: Sweeps) -> dict[str, Sweep]:
    """Return the sweeps that were asked for, by name."""
    plans = sweeps(paper)
    chosen = {}
    for name in paper.only or plans:
        if name not in plans:
            raise fedsift.InputError(f"only: {name!r} is none of {', '.join(plans)}.")
        plan = plans[name]
        chosen[name] = plan(paper) if callable(plan) else plan
    return chosen


def run(paper: Paper, sweeps: Sweeps, finish: Finish | None = None) -> None:
    """Run each of a paper's sweeps in a folder of its name, and then call ``finish``.

    ``finish`` gets what `fedsift.sweep` returned, by the name of each sweep that was asked for.
    """
    results = {}
    for name, plan in chosen_sweeps(paper, sweeps).items():
        print(f"\n{name}", flush=True)
        results[name] = fedsift.sweep(
            plan,
            *paper.overrides,
            out=paper.out / name,
            dry_run=paper.dry_run,
            shard=paper.shard,
            progress=True,
        )
    if finish and not (paper.dry_run or paper.shard):
        finish(paper, results)


def main(sweeps: Sweeps, finish: Finish | None = None) -> None:
    """Run a paper as its command line asks. Bad input ends it with status 2."""
    script, *arguments = sys.argv
    if "--help" in arguments or "-h" in arguments:
        print(sys.modules["__main__"].__doc__, USAGE, sep="\n")
        return
    try:
        run(parse_arguments(Path(script).stem, arguments), sweeps, finish)
    except (fedsift.InputError, fedsift.RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, fedsift.InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
