"""``fedsift.run``."""

import json
import os
import time
from contextlib import nullcontext
from typing import Any

from fedsift.config.parse import parse
from fedsift.config.sources import Source, gather
from fedsift.store.claim import free_folder


def run(
    *sources: Source,
    out: str | os.PathLike[str] | None = None,
    progress: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Train a model across sites and audit their labels. With no arguments, run the demo.

    Args:
        sources: TOML files, ``"key=value"`` words and mappings, whose keys may be dotted or
            nested. A later source wins.
        out: The run folder, which must not hold a run. By default, a new one under ``runs/``.
        progress: Show the live progress and the closing summary.
        settings: More keys, such as ``rounds=10`` or ``sites={"count": 4}``. They win over all.

    Returns:
        The content of result.json, with the run folder's path under ``"out"``.

    Raises:
        InputError: A setting or a file is wrong. Nothing has been written.
        RunError: Training could not go on.
    """
    started = time.monotonic()
    given = gather(*sources, settings)
    named = given.pop("out", None)
    folder = free_folder(out or (named and str(named)))
    config = parse(given)

    # These load torch and Flower, which `import fedsift` and a refusal should not wait for.
    from fedsift.console.progress import show_progress
    from fedsift.engines.launch import launch
    from fedsift.server.job import Watcher
    from fedsift.sim.simulation import simulate

    with show_progress(config.rounds, folder) if progress else nullcontext(Watcher()) as watcher:
        launch(simulate(config), folder, watcher, started)
    result: dict[str, Any] = json.loads((folder / "result.json").read_bytes())
    return result | {"out": str(folder)}
