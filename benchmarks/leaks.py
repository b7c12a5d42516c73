"""What the attacks of attacks.py get from the default audit's transcripts, on real data."""

import argparse
import tempfile
from pathlib import Path

import attacks
import numpy as np
import torch
from cases import CASES, FIVE
from harness import print_row, spread
from judge import made_up
from safetensors.torch import load_file

import fedsift
from fedsift.config.implied import with_audit_defaults
from fedsift.config.parse import parse
from fedsift.config.sources import gather
from fedsift.data.readers.python_objects import Inputs
from fedsift.models.networks.network import Model, infer
from fedsift.sim.simulation import simulate

SETS = {"heart": {}, "adult": {}, "trec": {}, "worse, IID": FIVE | {"data.limit": 2000}}
# The rows that are held out stand for those that a site does not have.
RECORDED = {"privacy.transcript": True, "engine": "local", "audit.all-rows": True}
HELD = {"data.test": None, "data.test-fraction": 0.2}


class Recorded:
    def __init__(self, settings: dict, folder: str) -> None:
        settings, inputs = with_audit_defaults(gather(settings, RECORDED, HELD)), Inputs()
        self.out = Path(tempfile.mkdtemp(dir=folder))
        fedsift.run(settings, out=self.out)
        self.run = attacks.Transcripts(self.out)
        self.simulation = simulate(parse(inputs.taken_from(settings)), inputs.frames)
        self.sites = self.simulation.sites
        self.rows = {n: s.features[: len(s.rows) - s.held] for n, s in self.sites.items()}

    def rebuilt(self, gram: np.ndarray, sites: list[str]) -> int:
        scale = np.vstack([*self.rows.values()]).std(0).clip(min=1e-9)
        found = (
            a(gram, self.run.features.narrow) for a in (attacks.span_search, attacks.match_moments)
        )
        return attacks.hits(np.vstack([*found]), np.vstack([self.rows[s] for s in sites]), scale)

    def advantages(self, by_site: bool) -> tuple[float, float]:
        """Return that from the judge's sums, and that from the trained model alone."""
        model = Model(self.simulation.spec.architecture)
        model.load_state_dict(load_file(self.out / "model.safetensors"))
        sums, outputs, inside = [], [], []
        for name, site in self.sites.items():
            trained = len(self.rows[name])
            count = min(site.held, trained)
            chosen = np.r_[:count, trained : trained + count]
            rows, labels = site.features[chosen], site.evidence[chosen].argmax(1)
            scores = attacks.membership_scores(self.run, rows, labels, name if by_site else None)
            sums.append(scores.argsort(1).argsort(1) / len(rows))  # sites' scales differ
            logits = infer(model, torch.tensor(rows)).log_softmax(1).numpy()
            outputs.append(logits[np.arange(len(rows)), labels])
            inside.append(chosen < trained)
        return tuple(attacks.advantage(np.hstack(s), np.hstack(inside)) for s in (sums, outputs))


def measure(name: str, data: Path, seed: int, folder: str) -> list[float]:
    settings = CASES[name](data, seed) | SETS[name] | {"seed": seed}
    private = {"epsilon": 4, "unit": "row", "public": made_up(settings, Path(folder))}
    masked, opened, by_row = (
        Recorded(settings | {"privacy": own}, folder) for own in ({}, {"level": "open"}, private)
    )
    total, largest = (
        masked.run.total("judge_gram")["gram"],
        max(masked.rows, key=lambda s: len(masked.rows[s])),
    )
    others = total - opened.run.part("judge_gram", largest)["gram"]
    rebuilt = (
        masked.rebuilt(total, [*masked.rows]),
        masked.rebuilt(others, [*masked.rows.keys() - {largest}]),
    )
    (open_sums, model), (sums, _) = opened.advantages(True), masked.advantages(False)
    return [*rebuilt, open_sums, sums, model, *by_row.advantages(False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    seen = "open", "masked", "the model", "ε = 4", "its model"
    print_row("", "rebuilt by the server", "by the largest site", *seen, header=True)
    for name in given.sets:
        with tempfile.TemporaryDirectory() as folder:
            runs = np.array([measure(name, given.data, s, folder) for s in range(given.seeds)]).T
        print_row(name, *(f"{r.sum():.0f}" for r in runs[:2]), *(spread([*r], 2) for r in runs[2:]))
    with tempfile.TemporaryDirectory() as folder, attacks.leaky(width=1500):
        control = Recorded(
            CASES["heart"](given.data, 0) | {"privacy.level": "open", "rounds": 1}, folder
        )
        found = sum(
            control.rebuilt(control.run.part("judge_gram", s)["gram"], [s]) for s in control.rows
        )
    print(f"With 1,500 features, no jitter and no masks, {found} of heart's rows are rebuilt.")


if __name__ == "__main__":
    main()
