"""Fill in a run's audit files, as a reviewer would."""

from pathlib import Path

import pandas as pd


def decide(result, choose, answer, sites=None):
    """Write `answer(rows)` for the rows that `choose(rows)` marks, in each site's file."""
    for path in Path(result["out"]).glob("sites/*/audit.csv"):
        if sites is None or path.parent.name in sites:
            rows = pd.read_csv(path, dtype={"decision": str})
            rows.assign(decision=pd.Series(answer(rows)).where(choose(rows))).to_csv(
                path, index=False
            )
    return f"data.decisions={result['out']}"


def truthfully(table):
    return lambda rows: table["truth"].to_numpy()[rows["row"]]
