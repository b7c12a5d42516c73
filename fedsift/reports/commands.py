"""Commands that a reader can paste into a shell as they stand, for the pages and the terminal."""

import shlex
from dataclasses import dataclass
from pathlib import Path

NEW_ROWS = "new.csv"  # stands for the reader's own file, which no run can know
IN_TRANSIT = "fedsift-in-transit"  # names a scratch folder whose files are sent elsewhere
ADAPTED_FOLDER = "adapted"  # in a deployed site's run folder, holds the model adapted to the site

# Where a deployment's containers find their folders. The reader has them under other paths.
_SERVER_CONTAINER_RUNS = "/server/runs"
_SITE_CONTAINER_RUNS = "/site/runs"


@dataclass(frozen=True)
class Commands:
    """The commands for a run's folder, or for a site's.

    Attributes:
        path: The folder's absolute path, or a relative one if the reader's is not known. That is
            ".", or for a deployed site's run the path from the site's folder.
        run_name: The folder's name, which in a deployment is also that of the run at each site.
    """

    path: str
    run_name: str = ""

    @classmethod
    def for_folder(cls, folder: Path | None) -> "Commands":
        """Return the commands for a folder as this process sees it, or for an unknown one."""
        if folder is None:
            return cls(".")
        folder = folder.absolute()
        if folder.parent.as_posix() == _SITE_CONTAINER_RUNS:
            return cls(".", folder.name).at_site()
        if folder.parent.as_posix() == _SERVER_CONTAINER_RUNS or IN_TRANSIT in folder.parts:
            return cls(".", folder.name)
        return cls(str(folder), folder.name)

    def at_site(self) -> "Commands":
        """Return the commands for this deployed run, as each site runs them in its own folder."""
        return Commands(f"runs/{self.run_name}" if self.run_name else ".", self.run_name)

    def inside(self, name: str) -> "Commands":
        """Return the commands for a folder inside this one."""
        return Commands(f"{self.path}/{name}", self.run_name)

    @property
    def is_from_site_folder(self) -> bool:
        """Whether the commands are to be run in a deployed site's folder."""
        return self.path.startswith("runs/")

    @property
    def where(self) -> str:
        """A sentence on where to run the commands. It is empty if any folder will do."""
        if self.is_from_site_folder:
            return "Run commands in the site's folder, which holds runs/."
        return "Run commands in the folder that holds this page." if self.path == "." else ""

    def review(self, site: str | None = None) -> str:
        """Open the review page, for all sites in the folder or for the one that is named."""
        options = [] if site is None else ["--site", site]
        return _line("review", self.path, *options)

    def predict(self, threshold: tuple[str, float] | None = None) -> str:
        """Label the rows of `NEW_ROWS`.

        Args:
            threshold: A class, and the probability from which to predict it.
        """
        options = []
        if threshold:
            name, probability = threshold
            options = ["--threshold", f"{name}={probability:g}"]
        return _line("predict", self.path, NEW_ROWS, *options)

    def check(self) -> str:
        """Audit the labels of `NEW_ROWS`."""
        return _line("check", self.path, NEW_ROWS)

    def export(self) -> str:
        """Write the model as ONNX."""
        return _line("export", self.path, "--out", "model.onnx")

    def train_again(self) -> str:
        """Start a new run with this run's settings, and the decisions of its review."""
        settings = str(Path(self.path, "config.toml"))
        return _line("run", settings, f"data.decisions={self.path}")


def _line(*words: str) -> str:
    return shlex.join(["fedsift", *words])
