"""Turn off one rule of the audit or of its model at a time, and measure what changes.

The sets are the nine of the corpus on which the rules were chosen. No setting turns a rule off,
so each is patched out of the package.
"""

import contextlib
import warnings
from unittest import mock

import numpy as np
import pandas as pd

from benchmarks.corpus import Case, all_cases, audit_figures, read_corpus
from benchmarks.harness import Table, add_only, argument_parser, spread

SETS = ("attrition", "banking77", "chile", "covid", "juice", "leaves", "support", "trec", "wine")

_STAGES = "fedsift.auditing.stages"
_TASKS = "fedsift.auditing.tasks"
_SIFT = "fedsift.strategies.sift"
WITHOUT_NETWORK = {f"{_SIFT}.strategy.MIN_CURVE_GAIN": np.inf}

# Each rule, and the patches under which it does nothing.
AUDIT_RULES = {
    "Each site's noise matrix": {f"{_STAGES}.thresholds.MIN_SHARED_WEIGHT": 1},
    "Each site's mix of classes": {f"{_STAGES}.thresholds.MIX_PRIOR_ROWS": 1e6},
    "The waves": {f"{_STAGES}.features._MAX_WAVES": 0},
    "The averaged regression": {
        f"{_TASKS}.site_regression.SiteRegression.averaged_outputs": (
            lambda self, weights: 0 * self.given_targets()
        )
    },
    "The shared noise matrix": {
        f"{_STAGES}.thresholds.MIN_SHARED_WEIGHT": 0,
        f"{_STAGES}.thresholds.OVERLAP_ALLOWANCE": np.inf,
    },
    "The sites' reliability": {f"{_TASKS}.judge.MIN_RELIABILITY_SPREAD": np.inf},
    "The largest site's own regression": {
        f"{_TASKS}.site_regression.SiteRegression.blend_with_local": lambda self, outputs: outputs
    },
    "Thinning": {
        f"{_STAGES}.bounds.UnlikelyClasses.of": classmethod(lambda cls, _, classes: cls(classes, 0))
    },
    "A site's allowances": {
        f"{_STAGES}.bounds.mix_allowances": lambda site_labels, _: np.ones(len(site_labels))
    },
    "The margin of relabels": {f"{_STAGES}.thresholds.RELABEL_MARGIN": 0},
}
MODEL_RULES = {
    "The network": WITHOUT_NETWORK,
    "The noise matrix in training": {
        # A label that cannot be verified is trained on as it is given.
        f"{_SIFT}.labels.unverifiable": lambda labels, _: np.ones(len(labels), bool)
    },
    "The sites' offsets": {f"{_TASKS}.audit.site_offsets": lambda logits, _: 0 * logits[0]},
}
COLUMNS = [
    *("without", "AUROC", "worst", "model", "worst"),
    *("right relabels", "wrong relabels", "false claims"),
]


def patched_audits(cases: list[Case], patches: dict) -> pd.DataFrame:
    """Return each case's figures, with these dotted names replaced by these values."""
    with contextlib.ExitStack() as stack:
        for target, value in patches.items():
            stack.enter_context(mock.patch(target, value))
        return pd.DataFrame(audit_figures(case) for case in cases)


def change_cells(before: pd.DataFrame, after: pd.DataFrame) -> list[str]:
    """Return a row's figures. Changes are paired by audit, and their spread is over the seeds."""

    def cell(by_seed: pd.Series, digits: int) -> str:
        return spread(by_seed, digits) if by_seed.round(digits).any() else ""

    seeds = after["seed"]
    cells = []
    for name in ("auroc", "model"):
        points = (100 * (after[name] - before[name])).groupby(seeds)
        cells += [cell(points.mean(), 2), cell(points.min(), 1)]
    for name in ("right relabels", "wrong relabels"):
        cells.append(cell((after[name] - before[name]).groupby(seeds).sum(), 0))
    is_false_claim = after["bound fails"] | after["relabels fail"]
    return [*cells, cell(is_false_claim.groupby(seeds).sum(), 1)]


def main() -> None:
    """Measure the table `rules`."""
    parser = argument_parser(__doc__, data="corpus/", seeds=3)
    add_only(parser, AUDIT_RULES | MODEL_RULES)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    corpus = read_corpus(arguments.data)
    cases = list(all_cases({name: corpus[name] for name in SETS}, arguments.seeds))

    table = Table("rules", COLUMNS)
    # The audit's own rules need no network, which takes most of a run's time.
    for rules, common_patches in ((AUDIT_RULES, WITHOUT_NETWORK), (MODEL_RULES, {})):
        chosen = [rule for rule in rules if rule in arguments.only]
        if not chosen:
            continue
        before = patched_audits(cases, common_patches)
        for rule in chosen:
            after = patched_audits(cases, common_patches | rules[rule])
            table.add(rule, *change_cells(before, after))
