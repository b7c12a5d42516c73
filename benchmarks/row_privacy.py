"""Measure what an audit loses when each row is protected by differential privacy, at ε = 4.

It is compared with the default audit under masks, and with each site auditing its rows alone.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import fedsift
from benchmarks.cases import FIVE_SITES, TABLES
from benchmarks.harness import Table, argument_parser, percent, run_here, spread
from fedsift.config.implied import with_audit_defaults
from fedsift.config.sources import gather

EPSILON = 4
PUBLIC_ROWS = 300


def with_row_privacy(settings: dict, folder: Path) -> dict:
    """Return settings that protect each row. A made-up file in the folder serves as the public one.

    Each of its columns is drawn by itself, which keeps the column's scale but no row. Its images
    are all the same one.
    """
    rows = settings["data.path"]
    if isinstance(rows, str):  # a pattern for files of images
        rows = pd.read_parquet(rows.replace("*", "0"))
        rows["image"] = [rows["image"][0]] * len(rows)
    rng = np.random.default_rng(0)
    public = pd.DataFrame({name: rng.choice(rows[name].to_numpy(), PUBLIC_ROWS) for name in rows})
    label = settings["data.label"]
    public[label] = np.resize(rows[label].unique(), PUBLIC_ROWS)
    path = folder / "public.parquet"
    public.to_parquet(path)
    return settings | {"privacy.epsilon": EPSILON, "privacy.unit": "row", "privacy.public": path}


def auroc_alone(settings: dict) -> float:
    """Return the AUROC over all rows, when each site audits its own in a separate run."""
    rows = settings["data.path"]
    site_column = settings.get("data.site")
    if site_column:
        sites = rows[site_column]
        rows = rows.drop(columns=site_column)
    else:
        rng = np.random.default_rng(settings["seed"])
        sites = rng.integers(FIVE_SITES["sites.count"], size=len(rows))

    one_site = {"data.site": None, "sites.count": 1, "sites.partition": "iid", "rounds": 1}
    is_wrong = []
    suspicion = []
    for _, site_rows in rows.groupby(sites):
        site_rows = site_rows.reset_index(drop=True)
        site_settings = gather(settings, one_site, {"data.path": site_rows})
        with tempfile.TemporaryDirectory() as out:
            fedsift.run(with_audit_defaults(site_settings), out=out)
            verdicts = fedsift.load(out).audits()
        is_wrong += list((site_rows["label"] != site_rows["truth"])[verdicts["row"]])
        suspicion += list(verdicts["suspicion"])
    return roc_auc_score(is_wrong, suspicion)


def compare(settings: dict) -> dict[str, float]:
    """Audit a table in all three ways, and return the figures of the table's columns."""
    masked = run_here(with_audit_defaults(settings))
    with tempfile.TemporaryDirectory() as folder:
        private = run_here(with_audit_defaults(with_row_privacy(settings, Path(folder))))
    return {
        "against masks": private["audit"]["auroc"] - masked["audit"]["auroc"],
        "against alone": private["audit"]["auroc"] - auroc_alone(settings),
        "masked accuracy": masked["accuracy"],
        "private accuracy": private["accuracy"],
    }


def main() -> None:
    """Measure the table `row-privacy`."""
    arguments = argument_parser(__doc__, data="tables/", seeds=3).parse_args()
    columns = ["", "AUROC, against masks", "against each site alone", "accuracy with masks, %"]
    table = Table("row-privacy", [*columns, f"at ε = {EPSILON}"])

    def add_row(title: str, by_seed: pd.DataFrame) -> None:
        table.add(
            title,
            spread(by_seed["against masks"]),
            spread(by_seed["against alone"]),
            percent(by_seed["masked accuracy"]),
            percent(by_seed["private accuracy"]),
        )

    by_table = []
    for name, case in TABLES.items():
        by_seed = pd.DataFrame(
            compare(gather(case(arguments.data, seed), {"seed": seed}))
            for seed in range(arguments.seeds)
        )
        add_row(name, by_seed)
        by_table.append(by_seed)
    add_row("**mean**", sum(by_table) / len(by_table))
