"""Install fedsift from a wheel, then from a git URL, and run the demo outside the checkout."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import print_row

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def call(*command: str | Path) -> None:
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        call(sys.executable, "-m", "venv", "env")
        pip, fedsift = folder / "env/bin/pip", folder / "env/bin/fedsift"
        call(pip, "wheel", "--no-deps", ROOT)
        sources = {"wheel": next(folder.glob("*.whl")), "git": f"git+{ROOT.as_uri()}"}
        print_row("installed from", "accuracy", "model_sha256", header=True)
        for kind, source in sources.items():
            call(pip, "install", source)
            call(fedsift, "run", "--out", kind)
            call(pip, "uninstall", "--yes", "fedsift")
            result = json.loads((folder / kind / "result.json").read_text())
            print_row(kind, f"{result['accuracy']:.3f}", result["model_sha256"][:12])


if __name__ == "__main__":
    main()
