"""Run the attacks of attacks.py on the transcripts of default audits of real data.

The control takes the protection away, to show that the attacks can succeed.
"""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

import fedsift
from benchmarks import attacks, cases
from benchmarks.harness import Table, add_only, argument_parser, spread
from benchmarks.row_privacy import EPSILON, with_row_privacy
from fedsift.config.implied import with_audit_defaults
from fedsift.config.parse import parse
from fedsift.config.sources import gather
from fedsift.data.readers.python_objects import Inputs
from fedsift.models.networks.network import Model, infer
from fedsift.sim.simulation import simulate

# Each set's case, and its number of seeds.
SETS = {
    "heart": (cases.heart, 3),
    "adult": (cases.CASES["adult"], 1),
    "trec": (cases.CASES["trec"], 1),
    "CIFAR-10N": (cases.cifar10n, 1),
}
RECORDING = {
    "privacy.transcript": True,
    "engine": "local",
    # The rows that are held out stand for those that a site does not have.
    "audit.all-rows": True,
    "data.test": None,
    "data.test-fraction": 0.2,
}
CONTROL_FEATURES = 1500


class RecordedAudit:
    """An audit that has run in a folder, with the truth that its attackers are scored on.

    Attributes:
        transcripts: The messages of the run.
        rows: Each site's training rows.
    """

    def __init__(self, settings: dict, out: Path) -> None:
        settings = with_audit_defaults(gather(settings, RECORDING))
        fedsift.run(settings, out=out)
        inputs = Inputs()
        self._out = out
        self._simulation = simulate(parse(inputs.taken_from(settings)), inputs.frames)
        self.transcripts = attacks.Transcripts(out)
        self.rows = {
            name: site.features[: len(site.rows) - site.held]
            for name, site in self._simulation.sites.items()
        }

    def count_rebuilt(self, gram: np.ndarray, sites: Iterable[str]) -> int:
        """Count the rows of these sites that either attack rebuilds from their Σ φφᵀ."""
        expansion = self.transcripts.features.narrow
        guesses = [attacks.span_search(gram, expansion), attacks.match_moments(gram, expansion)]
        targets = np.vstack([self.rows[site] for site in sites])
        deviations = np.vstack(list(self.rows.values())).std(0).clip(min=1e-9)
        return attacks.hits(np.vstack(guesses), targets, deviations)

    def membership_advantages(self, by_site: bool = False) -> tuple[float, float]:
        """Return the advantage from the judge's sums, and that from the trained model alone.

        Args:
            by_site: Whether the attacker reads each site's own sums, and not only their total.
        """
        model = Model(self._simulation.spec.architecture)
        model.load_state_dict(load_file(self._out / "model.safetensors"))
        sum_scores = []
        model_scores = []
        is_member = []
        for name, site in self._simulation.sites.items():
            # The candidates are equally many training rows and held-out rows.
            trained = len(self.rows[name])
            count = min(site.held, trained)
            candidates = np.r_[:count, trained : trained + count]
            rows = site.features[candidates]
            labels = site.evidence[candidates].argmax(1)
            is_member.append(candidates < trained)

            source = name if by_site else None
            scores = attacks.membership_scores(self.transcripts, rows, labels, source)
            sum_scores.append(scores.argsort(1).argsort(1) / len(rows))  # ranks, as scales differ
            log_probabilities = infer(model, torch.tensor(rows)).log_softmax(1).numpy()
            model_scores.append(log_probabilities[np.arange(len(rows)), labels])
        return (
            attacks.advantage(np.hstack(sum_scores), np.hstack(is_member)),
            attacks.advantage(np.hstack(model_scores), np.hstack(is_member)),
        )


def attack(settings: dict, folder: Path) -> list[float]:
    """Return the rows rebuilt by the server or the largest site, and then the five advantages."""
    masked = RecordedAudit(settings, folder / "masked")
    unmasked = RecordedAudit(settings | {"privacy.level": "open"}, folder / "open")
    private = RecordedAudit(with_row_privacy(settings, folder), folder / "private")

    total = masked.transcripts.total("judge_gram")["gram"]
    largest = max(masked.rows, key=lambda site: len(masked.rows[site]))
    of_other_sites = total - unmasked.transcripts.part("judge_gram", largest)["gram"]
    rebuilt = masked.count_rebuilt(total, masked.rows)
    rebuilt += masked.count_rebuilt(of_other_sites, masked.rows.keys() - {largest})

    from_open_sums, from_model = unmasked.membership_advantages(by_site=True)
    from_masked_sums, _ = masked.membership_advantages()
    return [rebuilt, from_open_sums, from_masked_sums, from_model, *private.membership_advantages()]


def measure_sets(names: list[str], data: Path) -> None:
    """Measure the table `leaks`."""
    columns = ["", "seeds", "rows rebuilt", "open sums", "masked sums", "the model"]
    table = Table("leaks", [*columns, f"sums at ε = {EPSILON}", "that model"])
    for name in names:
        case, seeds = SETS[name]
        by_seed = []
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as folder:
                by_seed.append(attack(case(data, seed) | {"seed": seed}, Path(folder)))
        rebuilt, *advantages = zip(*by_seed, strict=True)
        table.add(name, str(seeds), str(sum(rebuilt)), *(spread(a, 2) for a in advantages))


def measure_control(data: Path) -> None:
    """Measure the table `leaks-control`."""
    settings = cases.heart(data, 0) | {"privacy.level": "open", "rounds": 1}
    rebuilt = 0
    with tempfile.TemporaryDirectory() as out, attacks.leaky(width=CONTROL_FEATURES):
        audit = RecordedAudit(settings, Path(out))
        for site in audit.rows:
            gram = audit.transcripts.part("judge_gram", site)["gram"]
            rebuilt += audit.count_rebuilt(gram, [site])
    table = Table("leaks-control", ["without protection", "rows", "rows rebuilt"])
    table.add("heart", str(sum(map(len, audit.rows.values()))), str(rebuilt))


def main() -> None:
    """Measure both tables."""
    parser = argument_parser(__doc__, data="tables/, text/ and cifar10n/")
    add_only(parser, [*SETS, "control"])
    arguments = parser.parse_args()
    measure_sets([name for name in arguments.only if name in SETS], arguments.data)
    if "control" in arguments.only:
        measure_control(arguments.data)
