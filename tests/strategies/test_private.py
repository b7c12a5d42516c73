"""Site-level differential privacy."""

import math
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from scipy import stats

from fedsift import InputError, RunError
from fedsift.core.errors import Refusal
from fedsift.core.exact_sum import ExactSum
from fedsift.privacy import gaussian as privacy
from fedsift.privacy.differential import PrivateFederation
from fedsift.privacy.site_level import bounds_of
from fedsift.strategies import fedavg
from fedsift.strategies.private import PRIVATE, train
from tests.simulations import simulated

SMALL = {"rounds": 2, "sites.count": 4, "data.limit": 200, "privacy.epsilon": 2, "model.hidden": 32}


@pytest.mark.parametrize("epsilon", [0.5, 2, 8])
def test_the_noise_meets_the_closed_form_of_the_gaussian_mechanism(epsilon):
    mu = math.sqrt(privacy.cost_of(epsilon, 1e-5))  # Balle and Wang (2018), Theorem 8
    below, above = stats.norm.cdf([mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu])
    assert below - math.exp(epsilon) * above == pytest.approx(1e-5, rel=1e-4)
    assert privacy.epsilon_of(mu**2, 1e-5) == pytest.approx(epsilon)


@pytest.mark.parametrize("size", [1e-3, 0.5, 1e12, math.inf, math.nan])
def test_a_clipped_vector_keeps_its_bound_when_rounded(size):
    vector = {name: size * torch.ones(10_000) / 100 for name in "ab"}
    total = ExactSum()
    total.add(privacy.clipped(vector, 0.01))
    length = float(torch.cat(list(total.total().values())).norm())
    assert length <= 0.01
    assert length == pytest.approx(min(size * 2**0.5, 0.01) if size < math.inf else 0, rel=5e-3)


def test_the_noise_is_normal_and_follows_no_seed():
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append(privacy.secret_noise(torch.zeros(200, 1000)))
    assert not draws[0].equal(draws[1])
    assert stats.kstest(draws[0].flatten(), "norm").statistic < 0.01


def test_denoising_recovers_a_covariance_and_gives_a_proper_one():
    true = torch.diag(torch.tensor([0.7, 0.3] + [0] * 30))[None]
    noisy = true + 0.01 * torch.randn(1, 32, 32, generator=torch.Generator().manual_seed(0))
    found = privacy.denoised_covariances(noisy, 0.01)
    assert (found - true).norm() < (noisy - true).norm() / 2
    assert torch.linalg.eigvalsh(found).min() > -1e-6
    assert float(found[0].trace()) == pytest.approx(1, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", list(PRIVATE))
def test_the_noise_in_a_run_is_what_its_clipped_messages_and_its_epsilon_need(
    flower_apps, clinics, monkeypatch, strategy
):
    released, exact = [], PrivateFederation.sum

    def noisy_sum(federation, task, *rest):
        released.append(task.tensors((summed := exact(federation, task, *rest)).total))
        return summed

    monkeypatch.setattr(PrivateFederation, "sum", noisy_sum)
    monkeypatch.setattr(privacy, "secret_noise", torch.ones_like)
    settings = {"epsilon": 2, "clip": 0.05, "public": clinics["north"]}
    running = flower_apps(clinics)
    result = running.run(
        {"privacy": settings}, "data.label=label", "rounds=1", f"strategy.name={strategy}"
    )

    terms = [reply.tensors for call, reply in running.heard if call.task.startswith("train")]
    lengths, deviations = {}, {}
    for name, noisy in released[0].items():
        part, added = name.partition(".")[0], noisy - sum(term[name] for term in terms)
        deviations[part] = min(deviations.get(part, math.inf), float(added.min()))
        lengths[part] = lengths.get(part, 0) + torch.stack([t[name].square().sum() for t in terms])
    bounds = {part: 0.05 if part == "change" else 1 for part in lengths}
    assert all(lengths[part].max() <= bound**2 for part, bound in bounds.items())
    together = sum((bound / deviations[part]) ** 2 for part, bound in bounds.items()) ** -0.5
    assert together == pytest.approx(privacy.cost_of(2, 1e-5) ** -0.5, rel=1e-4)
    assert result["privacy"]["epsilon"] == pytest.approx(2)


@pytest.mark.slow
def test_nothing_that_the_server_keeps_depends_on_the_sites_but_through_the_noisy_sums(
    flower_apps, clinics, tmp_path, monkeypatch
):
    """With those sums fixed, a site may hold anything, even rows that make training fail."""
    total = ExactSum.total  # the public rows' summary stays
    blank = lambda self: {n: t * ("cells" in self.partial) for n, t in total(self).items()}  # noqa: E731
    monkeypatch.setattr(ExactSum, "total", blank)
    monkeypatch.setattr(
        privacy, "secret_noise", lambda t: torch.arange(t.numel()).reshape(t.shape).sin()
    )
    odd = pd.read_csv(clinics["north"])[:9].assign(label=["new", "a|b", ""] * 3, x0=1e9, ward="new")
    odd.to_csv(tmp_path / "odd.csv", index=False)

    def outcome(west):
        running = flower_apps(clinics | {"west": west})
        public = {"privacy.public": clinics["north"], "privacy.epsilon": 8}
        result = running.run(public, "data.label=label", "rounds=2")
        assert (running.folder / "west/runs/main/audit.csv").exists()
        files = [(running.out / name).read_text() for name in ("model.json", "config.toml")]
        told = [(call.task, call.fields) for call, _ in running.heard]
        return files, told, {key: result[key] for key in result.keys() - {"seconds", "out"}}

    assert outcome(clinics["west"]) == outcome(tmp_path / "odd.csv")


@pytest.mark.parametrize(
    ("settings", "is_noted"),
    [
        ({}, True),
        ({"sites.count": 100}, False),
        ({"sites.count": 100, "sites.fraction": 0.1}, True),
        ({"privacy.unit": "row"}, False),
    ],
)
def test_a_note_says_when_too_few_sites_share_the_noise(settings, is_noted):
    notes = simulated({"privacy.epsilon": 8, "sites.partition": "iid"} | settings).notes
    assert any("hides whole sites" in note for note in notes) == is_noted


def test_a_site_that_is_unlike_the_public_rows_is_refused_before_the_run(flower_apps, clinics):
    pd.read_csv(clinics["west"]).drop(columns="label").to_csv(clinics["west"], index=False)
    public = {"privacy.public": clinics["north"], "privacy.epsilon": 8, "data.label": "label"}
    with pytest.raises(InputError, match="west refuses"):
        (running := flower_apps(clinics)).run(public)
    assert not running.out.exists()


@pytest.mark.slow
def test_a_private_run_learns_with_little_noise_and_never_repeats(run):
    settings = SMALL | {"privacy.epsilon": 1000, "sites.count": 8, "data.limit": 400, "rounds": 5}
    results = [
        run(settings, "noise.kind=none", "sites.partition=iid", f"strategy.name={name}")
        for name in [*PRIVATE] * 2
    ]
    assert min(result["accuracy"] for result in results) > 0.5
    assert len({result["model_sha256"] for result in results}) == 4


def test_much_noise_leaves_the_model_finite_and_a_resumed_run_spends_no_more(flower_apps):
    running = flower_apps()
    running.meddle = lambda call, node: call.round == 2 and "it crashed"
    with pytest.raises(RunError):
        running.run(SMALL, "privacy.epsilon=0.1", "model.name=mlp")
    running.meddle = lambda call, node: None
    result = running.run("resume=true")
    assert result["privacy"]["epsilon"] == pytest.approx(0.1)
    assert all(
        t.isfinite().all() for t in load_file(Path(result["out"], "model.safetensors")).values()
    )


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("strategy.name=median", "median"),
        ("strategy.name=fedprox", "fedprox"),
        ("strategy.corrector=true", "corrector"),
        ("strategy.means=true", "means"),
        ("audit.judge=kernel", "judge"),
        ("sites.trainers=site-0:dpcls", "dpcls"),
        ("data.path=x.npz data.limit=", "graph"),
        ("data.path=x.csv data.label=y", "privacy.public"),
        ("privacy.epsilon= privacy.clip=3", "without privacy.epsilon"),
    ],
)
def test_what_the_guarantee_would_not_cover_is_refused(run, settings, named):
    with pytest.raises(InputError, match=named):
        run(SMALL, *settings.split())


def test_the_federation_lets_out_only_clipped_arrays_and_only_as_often_as_was_paid_for(
    run, monkeypatch
):
    assert set(bounds_of(train)) == {"change", "shares"}
    with pytest.raises(Refusal, match="train"):
        bounds_of(fedavg.train)
    private = PRIVATE["fedavg"]
    twice = lambda *a, once=private.round: once(*a) and once(*a)  # noqa: E731
    gathering = lambda self, state, number: self.federation.gather(train, self.request(state))  # noqa: E731
    for round, refusal in ((twice, "more sums than"), (gathering, "only be summed")):
        monkeypatch.setattr(private, "round", round)
        with pytest.raises(RunError, match=refusal):
            run(SMALL, "strategy.name=fedavg")
