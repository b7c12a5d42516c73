"""Only what is surely wrong leads to "Mend the files first"."""

import numpy as np
import pandas as pd
import pytest

from fedsift.config.parse import parse
from fedsift.data.readers.python_objects import Inputs
from fedsift.reports.answers.findings import site_findings
from fedsift.reports.commands import Commands
from fedsift.reports.summary import four_answers
from fedsift.sim.simulation import simulate
from tests.reports.invented_results import many_sites


def hospital(seed):
    rng = np.random.default_rng(seed)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(400, size=40), "D")
    return pd.DataFrame(
        {
            "weight": [f"{weight:.1f} kg" for weight in rng.normal(75, 8, 40)],
            "chol": rng.normal(200, 30, 40).round(),
            "ward": rng.choice(["east", "west"], 40),
            "seen": days.strftime("%Y-%m-%d"),
            "label": rng.choice(["ill", "well"], 40),
        }
    )


def steps_with(**columns):
    """Return the next steps after a run in which one of five sites has these columns."""
    sites = {name: hospital(seed) for seed, name in enumerate("abcde")}
    sites["e"] = sites["e"].assign(**columns)
    inputs = Inputs()
    settings = inputs.taken_from({"data.path": sites, "data.label": "label"})
    result = many_sites(3) | {"notes": simulate(parse(settings), inputs.frames).notes}
    answers = four_answers(result, site_findings(result), Commands.for_folder(None))
    return [step.text for step in answers[-1].steps]


SURELY_WRONG = {
    "seen": 45_000 + np.arange(40),  # a spreadsheet's serial numbers
    "weight": [f"{pounds} lb" for pounds in range(150, 190)],
}
MAY_BE_RIGHT = {
    "never measured": {"chol": np.nan},
    "zero": {"chol": 0},
    "other patients": {"chol": np.arange(40) + 900},
    "other wards": {"ward": ["north", "south"] * 20},
    "other classes": {"label": ["rare", "rarer"] * 20},
    "a code for no date": {"seen": 99},
    "another spelling": {"weight": lambda rows: rows["weight"].str.replace("kg", "kilos")},
}


@pytest.mark.parametrize("column", SURELY_WRONG)
def test_what_is_surely_wrong_comes_first(column):
    first, *_ = steps_with(**{column: SURELY_WRONG[column]})
    assert first.startswith("Mend the files first")
    assert repr(column) in first


@pytest.mark.parametrize("difference", MAY_BE_RIGHT)
def test_a_site_that_may_differ_by_nature_is_only_worth_a_look(difference):
    steps = steps_with(**MAY_BE_RIGHT[difference])
    assert not any("Mend" in step for step in steps)
    assert steps[1].startswith("Worth a look")


def test_files_that_are_alike_get_no_advice():
    assert not any("Check" in step for step in steps_with())
