"""fedsift, from the original files to its audits and report, as `fedsift run` does it."""

import atexit
import gc
import json
import sys
import tempfile
import time
from pathlib import Path

import fedsift


def main(folder: str) -> None:
    """Run the folder's settings, and report when each round ended."""
    atexit.register(gc.freeze)  # as in `fedsift.cli.main`
    settings = json.loads(Path(folder, "work.json").read_text())["settings"]
    ends = []
    out = tempfile.mkdtemp(dir=folder)
    result = fedsift.run(settings, out=out, on_round=lambda _: ends.append(time.time()))
    Path(folder, "report.json").write_text(json.dumps({"ends": ends} | result))


if __name__ == "__main__":
    main(sys.argv[1])
