"""Install fedsift as users do. This needs the package index, and uv, which Flower brings.

systems  Resolve it from wheels for each system and Python. Fails if one cannot install it.
lowest   Make environments of the lowest versions that pyproject.toml allows, for the tests.
"""

import os
import subprocess
import sys

from benchmarks.harness import ROOT, Table, argument_parser

UV = [sys.executable, "-m", "uv", "--quiet", "--no-config"]
SYSTEMS = {
    "Linux, x86": "x86_64-manylinux_2_28",
    "Linux, ARM": "aarch64-manylinux_2_28",
    "macOS 14, Apple silicon": "aarch64-apple-darwin",
    "Windows, x86": "x86_64-pc-windows-msvc",
}
PYTHONS = "3.11", "3.12", "3.13", "3.14"
OPTIONAL_PACKAGES = {"pymetis", "ray"}
TEST_TOOLS = "datasets hypothesis onnxruntime openpyxl playwright pytest-timeout pytest-xdist"


def resolve(*options: str) -> list[str]:
    """Return the pinned requirements of fedsift, from wheels alone."""
    command = [*UV, "pip", "compile", str(ROOT / "pyproject.toml"), "--only-binary=:all:"]
    command += ["--no-annotate", "--no-header", *options]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    return subprocess.check_output(command, env=environment, text=True).split()


def resolve_systems() -> None:
    """Measure the table `installs`: the optional packages that each system lacks."""
    table = Table("installs", ["optional packages missing on", *PYTHONS])
    for system, platform in SYSTEMS.items():
        cells = []
        for python in PYTHONS:
            target = [f"--python-platform={platform}", f"--python-version={python}"]
            packages = {pin.partition("==")[0] for pin in resolve("--extra=onnx", *target)}
            cells.append(", ".join(sorted(OPTIONAL_PACKAGES - packages)) or "none")
        table.add(system, *cells)


def install_lowest() -> None:
    """Make the environments under build/, and print the commands that test them."""
    environments = [
        ("lowest", [], "-k 'not export and not runs_no_code'"),
        ("lowest-onnx", ["--extra=onnx"], "-k 'export or runs_no_code'"),
    ]
    for name, extras, tests in environments:
        pins = resolve("--resolution=lowest-direct", *extras)
        folder = ROOT / "build" / name
        subprocess.run([*UV, "venv", "--clear", f"--python={sys.executable}", folder], check=True)
        install = [*UV, "pip", "install", f"--python={folder}"]
        subprocess.run([*install, f"--editable={ROOT}", *pins, *TEST_TOOLS.split()], check=True)
        subprocess.run([*install, "--no-deps", "flwr-datasets", "seaborn"], check=True)
        print(f"Now run: {folder}/bin/python -m pytest {tests}")


def main() -> None:
    """Run the chosen part."""
    parts = {"systems": resolve_systems, "lowest": install_lowest}
    parser = argument_parser(__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
