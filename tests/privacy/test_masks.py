"""Masked sums: that they cancel, what they hide, and what a site refuses."""

import itertools
from dataclasses import dataclass, replace
from typing import Annotated

import pytest
import torch
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given
from hypothesis import strategies as st

from fedsift import RunError
from fedsift.config.schema import PrivacySettings
from fedsift.core.errors import Refusal
from fedsift.core.exact_sum import SCALE, ExactSum
from fedsift.core.result_fields import NON_NEGATIVE, Shape
from fedsift.core.stats import SiteStats
from fedsift.core.task import InvalidResult, task
from fedsift.messages import Reply
from fedsift.privacy.masks import UNMASK, MaskSpec, SiteMasks, unmask
from fedsift.privacy.secret_sharing import PRIME, combine, split
from fedsift.runtime.federation import GridFederation
from fedsift.store.site_ledger import SiteLedger

NAMES = list("abcde")
TERMS = {name: torch.arange(1000.0) * place / 7 for place, name in enumerate(NAMES, 1)}


@dataclass(frozen=True)
class Part:
    x: Annotated[torch.Tensor, Shape(1000), NON_NEGATIVE]


@task
def part(context: None, request: None) -> Part:
    raise NotImplementedError  # `Sites` answers for it


class Sites:
    """A transport to five sites with rosters and ledgers. ``lost`` has (site, task) pairs."""

    run, deployed = "", NAMES

    def __init__(self, folder, lost=()):
        keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in NAMES}
        roster = {name: key.public_key() for name, key in keys.items()}
        self.masks = {n: SiteMasks(n, keys[n], roster, SiteLedger(folder / n)) for n in NAMES}
        self.lost, self.heard, self.terms = lost, {}, dict(TERMS)
        self.public_keys = {}
        self.meddle = lambda site, reply: reply

    def hosts(self, sites, least):
        return {site: [0] for site in sites}

    def serve(self, site, call):
        return self.masks[site].serve(call, lambda _: Reply({"x": self.terms[site]}, {site: {}}))

    def call(self, calls, meanwhile=None):
        for _, call in calls:
            (site,) = call.sites
            self.heard[site, call.task] = call, reply = call, self.serve(site, call)
            lost = (site, call.task) in self.lost
            yield Reply(failures={site: "late"}) if lost else self.meddle(site, reply)

    def sum(self, quorum=0.5, least_sites=2):
        privacy = PrivacySettings(level="masked", least_sites=least_sites)
        stats = dict.fromkeys(NAMES, SiteStats(trainer="ce"))
        self.federation = GridFederation(self, stats, quorum, privacy)
        return self.federation.sum(part, None)


def exact(names):
    total = ExactSum()
    for name in names:
        total.add({"x": TERMS[name]})
    return total.total()["x"]


@given(st.integers(0, PRIME - 1), st.integers(2, 4))
def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not(secret, threshold):
    shares = dict(enumerate(split(secret, 5, threshold), 1))
    for count in (threshold - 1, threshold):
        for places in itertools.combinations(shares, count):
            found = combine(places, [[shares[place] for place in places]])
            assert (found == [secret]) == (count == threshold)


@pytest.mark.parametrize(
    ("lost", "counted"),
    [
        ([], "abcde"),
        ([("b", "public_key")], "acde"),
        ([("b", "part"), ("e", "part")], "acd"),
        ([("a", UNMASK), ("d", UNMASK)], "abcde"),
    ],
)
def test_the_masks_cancel_bit_for_bit_whoever_drops_out(tmp_path, lost, counted):
    summed = (sites := Sites(tmp_path, lost)).sum()
    assert list(summed.sites) == list(counted)
    assert summed.total.x.equal(exact(counted))
    assert {f.site for f in sites.federation.ledger.failures} == set(NAMES) - set(counted)


@pytest.mark.slow
def test_what_a_site_sends_is_uniform_and_new_each_time(tmp_path):
    sites, sent = Sites(tmp_path), []
    for _ in range(2):
        sites.sum()
        sent.append(sites.heard["a", "part"][1].tensors["x"])
    for values in (*sent, sent[0] - sent[1]):
        shares = [((values >> bit) & 1).double().mean() for bit in range(64)]
        assert 0.4 < min(shares) <= max(shares) < 0.6


def test_a_sum_that_needs_every_site_takes_one_message(tmp_path):
    assert (sites := Sites(tmp_path)).sum(quorum=1).total.x.equal(exact(NAMES))
    assert not [task for _, task in sites.heard if task == UNMASK]


@pytest.mark.parametrize(
    ("lost", "least_sites", "cause"),
    [
        ([(site, "part") for site in "abc"], 2, "sites.quorum asks for 3"),
        ([("a", "part"), ("b", "part")], 4, "privacy.least-sites asks for 4"),
        ([(site, UNMASK) for site in "abc"], 2, "too few sites were left"),
        ([("a", "part"), ("b", UNMASK)], 2, "too few sites were left"),
    ],
)
def test_with_too_few_sites_there_is_no_total(tmp_path, lost, least_sites, cause):
    assert (sites := Sites(tmp_path, lost)).sum(least_sites=least_sites) is None
    assert cause in sites.federation.last_failure()


@pytest.mark.slow
def test_a_late_answer_stays_hidden(tmp_path):
    (sites := Sites(tmp_path, [("b", "part")])).sum()
    call, late = sites.heard["b", "part"]
    spec, others = MaskSpec.model_validate_json(call.masks), "acde"
    shares = {site: sites.heard[site, "part"][1].secrets for site in others}
    revealed = {site: sites.heard[site, UNMASK][1].secrets for site in others}
    total = ExactSum()
    for site in NAMES:
        total.add(sites.heard[site, "part"][1].tensors)
    with pytest.raises(InvalidResult, match="do not cancel"):  # all but b's own mask comes off
        unmask(total.partial, spec, shares | {"b": late.secrets}, revealed)
    assert (total.partial["x"] / SCALE - exact(NAMES)).abs().median() > 1e9
    again = replace(sites.heard["a", UNMASK][0], fields={"answered": NAMES})
    with pytest.raises(Refusal, match="told of other sites' answers"):
        sites.serve("a", again)


@pytest.mark.slow
def test_a_site_refuses_strange_keys_used_masks_and_small_sums(tmp_path):
    (sites := Sites(tmp_path)).sum()
    call, second = sites.heard["a", "part"][0], sites.heard["a", UNMASK][0]
    spec = MaskSpec.model_validate_json(call.masks)

    def changed(**fields):
        return replace(
            call, masks=spec.model_copy(update={"nonce": "new"} | fields).model_dump_json()
        )

    refused = {
        "used these masks before": call,
        "key given for b": changed(keys=spec.keys | {"b": spec.keys["c"]}),
        "key given for z": changed(keys=spec.keys | {"z": spec.keys["c"]}),
        "two sites or more": changed(least=1),
        "not those of what it is asked": replace(changed(), round=9),
        "fewer than 3 sites": replace(second, fields={"answered": ["a", "b"]}),
        "no part in that sum": replace(second, masks=changed().masks),
    }
    for cause, asked in refused.items():
        with pytest.raises(Refusal, match=cause):
            sites.serve("a", asked)
    assert sites.serve("a", changed()).tensors


def test_a_spoiled_total_is_noticed(tmp_path):
    sites = Sites(tmp_path)
    sites.terms["a"] = -99 * TERMS["a"]
    assert sites.sum() is None
    assert "x is negative" in sites.federation.last_failure()

    def wrong_pads(site, reply):
        return (
            reply
            if reply.tensors or len(reply.secrets) == 1
            else replace(reply, secrets=dict.fromkeys(NAMES, "1"))
        )

    sites.terms, sites.meddle = TERMS, wrong_pads
    assert sites.sum() is None
    assert "do not cancel" in sites.federation.last_failure()


def test_arrays_cannot_be_gathered(tmp_path):
    (sites := Sites(tmp_path)).sum()
    with pytest.raises(RunError, match="can only be summed"):
        sites.federation.gather(part, None)
