"""Install fedsift as users do. This needs the package index, and uv, which Flower brings."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import print_row

ROOT = Path(__file__).resolve().parents[1]
UV = [sys.executable, "-m", "uv", "--quiet", "--no-config"]
SYSTEMS = {
    "Linux, x86": "x86_64-manylinux_2_28",
    "Linux, ARM": "aarch64-manylinux_2_28",
    "macOS 14, Apple silicon": "aarch64-apple-darwin",
    "Windows, x86": "x86_64-pc-windows-msvc",
}
PYTHONS = "3.11", "3.12", "3.13", "3.14"
TEST_TOOLS = "datasets hypothesis onnxruntime openpyxl playwright pytest-timeout pytest-xdist"


def resolved(*options: str) -> list[str]:
    """Return the pins for fedsift, from wheels alone."""
    project = str(ROOT / "pyproject.toml"), "--only-binary=:all:"
    command = [*UV, "pip", "compile", *project, "--no-annotate", "--no-header", *options]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    return subprocess.check_output(command, env=environment, text=True).split()


def systems() -> None:
    """Fail if some system cannot install it. Else show which optional packages each lacks."""
    print_row("lacking on", *PYTHONS, header=True)
    for title, platform in SYSTEMS.items():
        cells = []
        for python in PYTHONS:
            target = f"--python-platform={platform}", f"--python-version={python}"
            pins = resolved("--extra=onnx", *target)
            names = {pin.partition("==")[0] for pin in pins}
            cells.append(", ".join(sorted({"pymetis", "ray"} - names)))
        print_row(title, *cells)


def lowest() -> None:
    """Make environments of the lowest versions that pyproject.toml allows, for the tests."""
    for name, extra, tests in [
        ("lowest", [], "-k 'not export and not runs_no_code'"),
        ("lowest-onnx", ["--extra=onnx"], "-k 'export or runs_no_code'"),
    ]:
        pins, folder = resolved("--resolution=lowest-direct", *extra), ROOT / "build" / name
        subprocess.run([*UV, "venv", "--clear", f"--python={sys.executable}", folder], check=True)
        install = [*UV, "pip", "install", f"--python={folder}"]
        subprocess.run([*install, f"--editable={ROOT}", *pins, *TEST_TOOLS.split()], check=True)
        subprocess.run([*install, "--no-deps", "flwr-datasets", "seaborn"], check=True)
        print(f"Now run: {folder}/bin/python -m pytest {tests}")


def sources() -> None:
    """Install from a wheel, then from a git URL, and run the demo outside the checkout."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def call(*command: str | Path) -> None:
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        call(sys.executable, "-m", "venv", "env")
        pip, fedsift = folder / "env/bin/pip", folder / "env/bin/fedsift"
        call(pip, "wheel", "--no-deps", ROOT)
        places = {"wheel": next(folder.glob("*.whl")), "git": f"git+{ROOT.as_uri()}"}
        print_row("installed from", "accuracy", "model_sha256", header=True)
        for kind, source in places.items():
            call(pip, "install", source)
            call(fedsift, "run", "--out", kind)
            call(pip, "uninstall", "--yes", "fedsift")
            result = json.loads((folder / kind / "result.json").read_text())
            print_row(kind, f"{result['accuracy']:.3f}", result["model_sha256"][:12])


def main() -> None:
    suites = {suite.__name__: suite for suite in (systems, lowest, sources)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=suites)
    for name in parser.parse_args().suites:
        suites[name]()


if __name__ == "__main__":
    main()
