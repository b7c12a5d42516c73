"""Count the exchanges of a default audit, and the megabytes that all sites send and receive."""

from benchmarks.cases import CASES
from benchmarks.harness import Table, add_only, argument_parser, run_here
from fedsift.config.implied import with_audit_defaults
from fedsift.config.sources import gather


def value_range(values: list[float]) -> str:
    """Format the lowest and the highest value, or one if they read the same."""
    ends = [f"{end:,.1f}" if end < 10 else f"{end:,.0f}" for end in (min(values), max(values))]
    return " to ".join(dict.fromkeys(ends))


def main() -> None:
    """Measure the table `traffic`."""
    parser = argument_parser(__doc__, data="tables/, text/ and crowd/", seeds=3)
    add_only(parser, CASES)
    arguments = parser.parse_args()

    table = Table("traffic", ["", "exchanges", "MB moved"])
    for name in arguments.only:
        exchanges = []
        megabytes = []
        for seed in range(arguments.seeds):
            settings = gather(CASES[name](arguments.data, seed), {"seed": seed})
            result = run_here(with_audit_defaults(settings))
            exchanges.append(result["exchanges"])
            megabytes.append(sum(result["bytes"].values()) / 1e6)
        table.add(name, value_range(exchanges), value_range(megabytes))
