"""The demo's model in every way of running it. Fails unless they are all the same."""

import json
import tempfile
from pathlib import Path

from flower import private_flower
from harness import measure, print_row

WAYS = {
    "local": ["engine=local"],
    "fork": ["engine=fork", "workers=2"],
    "ray, 1 worker": ["engine=ray", "workers=1"],
    "ray, 2 workers": ["engine=ray", "workers=2"],
}


def main() -> None:
    print_row("seed", *WAYS, "flwr run", header=True)
    with tempfile.TemporaryDirectory() as home, private_flower(Path(home)) as flwr:
        for seed in range(3):
            results = [measure(*settings, f"seed={seed}") for settings in WAYS.values()]
            out = Path(home, f"run-{seed}")
            status, log = flwr(f"seed={seed} out='{out}'")
            if status != "finished:completed":
                raise SystemExit(log)
            results.append(json.loads((out / "result.json").read_text()))
            print_row(str(seed), *(f"{r['model_sha256'][:8]} {r['accuracy']:.3f}" for r in results))
            if len({result["model_sha256"] for result in results}) > 1:
                raise SystemExit("The models differ.")


if __name__ == "__main__":
    main()
