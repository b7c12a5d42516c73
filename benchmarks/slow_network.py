"""Deploy whole audits over a slow network that loses packets, and compare them with simulations.

The server and each site have a network namespace, so this needs root and `ip`.

heart    The four hospitals.
cuts     The same, with two cuts of 30 s: in mid-upload, and as a call arrives.
outage   The same, with a cut of 90 s in mid-upload.
4, 20    Mammography at so many sites.
"""

import math
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd

import fedsift
from benchmarks.cases import heart_files
from benchmarks.deployed import Up, up
from benchmarks.harness import FEDSIFT, Table, add_only, argument_parser
from benchmarks.slow_link import Host, Trigger, network

DELAY = 0.1  # seconds, each way
LOSS = 0.01
_ACKNOWLEDGEMENT_BYTES = 100  # a packet without data has fewer
_FULL_PACKET_BYTES = 1400


def cut_in_an_upload(seconds: float) -> Trigger:
    """Cut at the fifth full packet in a row that the site sends."""
    full_packets = 0

    def trigger(outgoing: bool, size: int) -> float:
        nonlocal full_packets
        if outgoing:
            full_packets = full_packets + 1 if size > _FULL_PACKET_BYTES else 0
        return seconds if full_packets == 5 else 0

    return trigger


def cut_as_a_call_arrives(seconds: float) -> Trigger:
    """Cut at an answer that the gate has held back, which is one to a site that asks for work."""
    asked_at = math.inf

    def trigger(outgoing: bool, size: int) -> float:
        nonlocal asked_at
        has_data = size > _ACKNOWLEDGEMENT_BYTES
        if has_data and outgoing:
            asked_at = time.monotonic()
        was_held_back = time.monotonic() - asked_at > DELAY + 0.25
        return seconds if has_data and was_held_back else 0

    return trigger


def cut_once(server: Up, site: Host, trigger: Trigger) -> None:
    """Let two more rounds end, then cut the site's link by the trigger, and wait for it to heal."""
    rounds = len(server.rounds()) + 2
    server.until(lambda: len(server.rounds()) >= rounds, 600)
    site.trigger = trigger
    server.until(lambda: 0 < site.cut_until < time.monotonic(), 600)


def matches_simulation(result: dict, deployment: Path, simulated: dict) -> bool:
    """Return whether no site was left out, and the model and all verdicts are the simulation's."""
    columns = ["row", "suggested", "suspicion", "action", "ask"]
    for site in simulated["sites"]:
        ours = pd.read_csv(deployment / site["folder"] / "runs/main/audit.csv", usecols=columns)
        expected = pd.read_csv(Path(simulated["out"], site["folder"], "audit.csv"), usecols=columns)
        if not ours.equals(expected):
            return False
    left_out = any("left out" in note for note in result["notes"])
    return not left_out and result["model_sha256"] == simulated["model_sha256"]


def deployed_audit(files: list[Path], label: str, cuts: list[Trigger], folder: Path) -> list[str]:
    """Audit with a site for each file, and return the row's cells. Each cut hits another site."""
    simulated = fedsift.audit(*files, label=label, engine="local", out=folder / "simulated")
    names = [site["name"] for site in simulated["sites"]]
    out = folder / "deployed"
    with network(1 + len(files), DELAY, LOSS) as (server_host, *hosts), ExitStack() as stack:
        init = ["deploy", "init", f"--label={label}", f"--address={server_host.address}"]
        init += [f"--out={out}", *(f"--remote={name}" for name in names)]
        subprocess.run([*FEDSIFT, *init], check=True, stdout=subprocess.DEVNULL)

        started = time.monotonic()
        server = stack.enter_context(up(out, enter=server_host.enter))
        for name, file, host in zip(names, files, hosts, strict=True):
            shutil.copy(file, out / "sites" / name / "data")
            stack.enter_context(up(out / "sites" / name, enter=host.enter))
        for host, trigger in zip(hosts, cuts, strict=False):
            cut_once(server, host, trigger)
        result = server.result(3600)
        return [
            str(len(hosts)),
            str(result["exchanges"]),
            f"{time.monotonic() - started:,.0f}",
            f"{sum(host.traffic for host in hosts) / 1e6:.1f}",
            "yes" if matches_simulation(result, out, simulated) else "no",
        ]


def split_file(path: Path, site_count: int, folder: Path) -> list[Path]:
    """Share a CSV file's rows at random among so many files."""
    rows = pd.read_csv(path, dtype=str)
    sites = np.random.default_rng(0).permutation(len(rows)) % site_count
    files = [folder / f"site-{number:02}.csv" for number in range(site_count)]
    for number, file in enumerate(files):
        rows[sites == number].to_csv(file, index=False)
    return files


def main() -> None:
    """Measure the table `slow-network`."""
    heart_cases = {
        "heart": ("heart", []),
        "cuts": ("heart, two cuts of 30 s", [cut_in_an_upload(30), cut_as_a_call_arrives(30)]),
        "outage": ("heart, a cut of 90 s", [cut_in_an_upload(90)]),
    }
    parser = argument_parser(__doc__, data="tables/")
    add_only(parser, [*heart_cases, "4", "20"])
    arguments = parser.parse_args()

    columns = ["", "sites", "exchanges", "seconds", "MB on the wire", "the simulation's results"]
    table = Table("slow-network", columns, title_columns=2)
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            if name in heart_cases:
                title, cuts = heart_cases[name]
                table.add(title, *deployed_audit(heart_files(arguments.data), "14", cuts, folder))
            else:
                files = split_file(arguments.data / "tables/mammography.csv", int(name), folder)
                table.add("mammography", *deployed_audit(files, "label", [], folder))
