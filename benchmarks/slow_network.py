"""Deploy whole audits over a slow network that loses packets, and compare them with simulations.

The server and each site have a network namespace, so this needs root and `ip`.

heart    The four hospitals.
cuts     The same, with two cuts of 30 s: in mid-upload, and as a call arrives.
outage   The same, with a cut of 90 s in mid-upload.
4, 20    Mammography at so many sites.
"""

import shutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.cases import heart_files
from benchmarks.deployed import Up, compare_with_simulation, read_result, split_file, up
from benchmarks.harness import FEDSIFT, ROOT, Table, add_only, argument_parser, time_command
from benchmarks.slow_link import Host, Trigger, network

DELAY = 0.1  # seconds, each way
LOSS = 0.01
COLUMNS = [
    "",
    "sites",
    "exchanges",
    "seconds",
    "MB on the wire",
    "wire ÷ arrays",
    "the simulation's results",
]
_FULL_PACKET_BYTES = 1400
_PACKETS_BEFORE_CUT = 4  # more than a TLS handshake has, so that the cut falls into a message


def cut_in_a_message(seconds: float, upload: bool) -> Trigger:
    """Cut at a run of full packets: in a site's upload, or else in a call to it."""
    full_packets = 0

    def trigger(outgoing: bool, size: int) -> float:
        nonlocal full_packets
        if outgoing == upload:
            full_packets = full_packets + 1 if size > _FULL_PACKET_BYTES else 0
        return seconds if full_packets == _PACKETS_BEFORE_CUT else 0

    return trigger


def cut_once(server: Up, site: Host, trigger: Trigger) -> None:
    """Cut the site's link by the trigger, and wait for it to heal. Fail if the run ends first."""
    site.trigger = trigger
    server.until(lambda: 0 < site.cut_until < time.monotonic(), 600)


def deployed_audit(
    files: list[Path], label: str, cuts: list[Trigger], folder: Path, checkout: Path
) -> list[str]:
    """Audit with a site for each file, and return the row's cells.

    Args:
        files: The sites' tables.
        label: The label's column.
        cuts: They happen in turn, each at another site.
        folder: An empty folder to work in.
        checkout: The folder whose fedsift is run.
    """
    in_checkout = ["env", f"--chdir={checkout}", f"PYTHONPATH={checkout}"]
    simulation = folder / "simulated"
    audit = ["audit", *files, f"--label={label}", f"--out={simulation}"]
    time_command([*in_checkout, *FEDSIFT, *audit], watch_memory=False)
    names = [site["name"] for site in read_result(simulation)["sites"]]

    out = folder / "deployed"
    with network(1 + len(files), DELAY, LOSS) as (server_host, *hosts), ExitStack() as stack:
        init = ["deploy", "init", f"--label={label}", f"--address={server_host.address}"]
        init += [f"--out={out}", *(f"--remote={name}" for name in names)]
        time_command([*in_checkout, *FEDSIFT, *init], watch_memory=False)

        started = time.monotonic()
        server = stack.enter_context(up(out, enter=[*server_host.enter, *in_checkout]))
        for name, file, host in zip(names, files, hosts, strict=True):
            shutil.copy(file, out / "sites" / name / "data")
            stack.enter_context(up(out / "sites" / name, enter=[*host.enter, *in_checkout]))
        for host, trigger in zip(hosts, cuts, strict=False):
            cut_once(server, host, trigger)
        result = server.result(3600)
        seconds = time.monotonic() - started
        wire_bytes = sum(host.traffic for host in hosts)

    return [
        str(len(hosts)),
        str(result["exchanges"]),
        f"{seconds:,.0f}",
        f"{wire_bytes / 1e6:.1f}",
        f"{wire_bytes / sum(result['bytes'].values()):.2f}",
        compare_with_simulation(out, simulation),
    ]


def main() -> None:
    """Measure the table `slow-network`."""
    two_cuts = [cut_in_a_message(30, upload=True), cut_in_a_message(30, upload=False)]
    heart_cases = {
        "heart": ("heart", []),
        "cuts": ("heart, two cuts of 30 s", two_cuts),
        "outage": ("heart, a cut of 90 s", [cut_in_a_message(90, upload=True)]),
    }
    parser = argument_parser(__doc__, data="tables/")
    add_only(parser, [*heart_cases, "4", "20"])
    parser.add_argument(
        "--checkout", type=Path, default=ROOT, metavar="DIR", help="measure another commit's code"
    )
    arguments = parser.parse_args()
    checkout = arguments.checkout.resolve()

    table = Table("slow-network", COLUMNS, title_columns=2)
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            if name in heart_cases:
                title, cuts = heart_cases[name]
                cells = deployed_audit(heart_files(arguments.data), "14", cuts, folder, checkout)
            else:
                title = "mammography"
                files = split_file(arguments.data / "tables/mammography.csv", int(name), folder)
                cells = deployed_audit(files, "label", [], folder, checkout)
        if checkout != ROOT:
            title += f", with the code in {checkout.name}"
        table.add(title, *cells)
