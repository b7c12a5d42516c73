"""fedsift, from the original files to its audits and report, as `fedsift run` does it.

The command forks its workers. A call from Python spawns them, which takes more time and memory.
"""

import atexit
import gc
import json
import sys
import tempfile
import time
from pathlib import Path

import fedsift
from fedsift.core.process import as_command


def main(folder: str) -> None:
    """Run the folder's settings, and report when each round ended."""
    atexit.register(gc.freeze)  # as in `fedsift.cli.main`
    settings = json.loads(Path(folder, "work.json").read_text())["settings"]
    ends = []
    out = tempfile.mkdtemp(dir=folder)
    with as_command():
        result = fedsift.run(settings, out=out, on_round=lambda _: ends.append(time.time()))
    Path(folder, "report.json").write_text(json.dumps({"ends": ends} | result))


if __name__ == "__main__":
    main(sys.argv[1])
