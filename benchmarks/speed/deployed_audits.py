"""Time whole masked audits from `fedsift deploy up` to its end, beside their simulations.

heart         The four hospitals, which a logistic regression fits.
mammography   Four sites, which also train a network.
many-sites    Mammography at 100 sites, once.
"""

import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.cases import heart_files
from benchmarks.deployed import compare_with_simulation, init, read_result, split_file
from benchmarks.harness import (
    FEDSIFT,
    Table,
    add_only,
    argument_parser,
    limit_cores,
    spread,
    time_command,
)

COLUMNS = [
    "",
    "sites",
    "exchanges",
    "simulated, s",
    "deployed, s",
    "deployed ÷ simulated",
    "deployed, peak GB",
    "the simulation's results",
]


def audit_both_ways(files: list[Path], label: str) -> dict:
    """Simulate an audit and then deploy it, with a site for each file. Return what was measured."""
    words = [*files, f"--label={label}", "privacy.level=masked"]
    with tempfile.TemporaryDirectory() as scratch:
        simulation = Path(scratch, "simulated")
        deployment = Path(scratch, "deployed")
        init(deployment, *words)
        audit = [*FEDSIFT, "audit", *words, f"--out={simulation}"]
        simulated = time_command(audit, watch_memory=False)
        deployed = time_command([*FEDSIFT, "deploy", "up", deployment])
        return {
            "exchanges": read_result(deployment / "server/runs/main")["exchanges"],
            "simulated": simulated.seconds,
            "deployed": deployed.seconds,
            "peak": deployed.peak_gb,
            "comparison": compare_with_simulation(deployment, simulation),
        }


def measure(files: list[Path], label: str, repeats: int) -> list[str]:
    """Return a row's cells, after its title."""
    runs = pd.DataFrame([audit_both_ways(files, label) for _ in range(repeats)])
    return [
        str(len(files)),
        str(runs["exchanges"].max()),
        spread(runs["simulated"], 1),
        spread(runs["deployed"], 1),
        spread(runs["deployed"] / runs["simulated"], 1),
        f"{runs['peak'].max():.1f}",
        "; ".join(runs["comparison"].unique()),
    ]


def main() -> None:
    """Measure the table `deployed-audits`."""
    parser = argument_parser(__doc__, data="tables/")
    add_only(parser, ["heart", "mammography", "many-sites"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sites", type=int, default=100, help="of many-sites (100)")
    arguments = parser.parse_args()
    limit_cores(2)

    table = Table("deployed-audits", COLUMNS, title_columns=2)
    if "heart" in arguments.only:
        table.add("heart", *measure(heart_files(arguments.data), "14", arguments.repeats))
    mammography = arguments.data / "tables/mammography.csv"
    cases = {"mammography": (4, arguments.repeats), "many-sites": (arguments.sites, 1)}
    for name, (site_count, repeats) in cases.items():
        if name in arguments.only:
            with tempfile.TemporaryDirectory() as scratch:
                files = split_file(mammography, site_count, Path(scratch))
                table.add("mammography", *measure(files, "label", repeats))
