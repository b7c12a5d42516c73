"""Choose each method's settings for examples/sweeps/baselines.toml, without the test rows.

Every method gets six candidates, each scored on validation rows under the two stronger noises.
"""

import argparse
import tomllib
from pathlib import Path

import tomli_w

import fedsift
from fedsift.config.registry import STRATEGIES

SWEEP = Path(__file__).parents[1] / "examples" / "sweeps" / "baselines.toml"
CASES = ("sym. 0.8, 0.7", "asym. 0.6, 0.7")
SEED = 10  # seeds 0 to 2 are those of the reported figures


def steps(*pairs: tuple[float, int]) -> list[dict]:
    return [{"trainer.learning-rate": rate, "trainer.batch-size": size} for rate, size in pairs]


def with_own(key: str, *values: object) -> list[dict]:
    """Three ways to take steps, with each of two values of the method's main key."""
    return [s | {key: v} for s in steps((0.03, 64), (0.1, 64), (0.3, 256)) for v in values]


def grid(rates: list[float], sizes: list[int]) -> list[dict]:
    return steps(*((rate, size) for rate in rates for size in sizes))


PLAIN = grid([0.03, 0.1, 0.3], [64, 256])
CANDIDATES = {
    "fedcova": PLAIN,
    "fedavg": PLAIN,
    "fedcorr": with_own("strategy.proximal", 5, 0.5),
    "fednoro": with_own("strategy.distillation", 0.8, 0.4),
    "rofl": with_own("strategy.forget-rate", "", 0.2),
    "fedned": with_own("strategy.uncertainty", 1.2, 1.05),
    "fedgr": with_own("strategy.distillation", 1, 0.1),
    "sift": PLAIN,
    "coteaching": with_own("trainer.forget-rate", "", 0.2),
    "gce": with_own("trainer.q", 0.7, 0.4),
    "sce": with_own("trainer.cross-entropy", 0.1, 1),
    "mixup": with_own("trainer.mixup", 1, 4),
    "fedprox": with_own("strategy.proximal", 0.01, 0.1),
    "fedavgm": with_own("strategy.server-momentum", 0.7, 0.3),
    "fedadam": with_own("strategy.server-rate", 0.01, 0.003),
    "median": PLAIN,
    "trimmed-mean": with_own("strategy.faulty", 0.2, 0.1),
    "krum": with_own("strategy.faulty", 0.2, 0.4),
    "fedsgd": grid([0.001, 0.003, 0.01], [64, 0]),
    "solo": PLAIN,
    "pooled": grid([0.001, 0.003, 0.03], [64, 256]),  # a round is a whole epoch of steps
    "clean": PLAIN,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="runs/tuning")
    parser.add_argument("--methods", nargs="+", default=list(CANDIDATES))
    given = parser.parse_args()

    variants = {
        f"{name} {number}": {
            f"{'strategy' if name in STRATEGIES.names() else 'trainer'}.name": name
        }
        | {key: value for key, value in settings.items() if value != ""}
        for name in given.methods
        for number, settings in enumerate(CANDIDATES[name])
    }
    sweep = tomllib.loads(SWEEP.read_text())
    cases = {name: sweep["cases"][name] for name in CASES}
    plan = {"base": sweep["base"], "cases": cases, "variants": variants, "seeds": [SEED]}
    runs = fedsift.sweep(plan, "data.validation-fraction=0.03", out=given.out, progress=True)

    scores = runs["accuracy"].fillna(0).groupby(runs["method"], sort=False).mean()
    best = scores.groupby(lambda variant: variant.split()[0], sort=False).idxmax()
    print(tomli_w.dumps({"variants": {name: variants[chosen] for name, chosen in best.items()}}))


if __name__ == "__main__":
    main()
