"""The server's messages in a masked sum. `privacy.masks` explains the protocol."""

import secrets
from collections.abc import Iterable
from dataclasses import replace

from fedsift.core.exact_sum import SCALE, ExactSum
from fedsift.core.task import InvalidResult
from fedsift.messages import Call
from fedsift.privacy.masks import PUBLIC_KEY, UNMASK, MaskSpec, Secrets, unmask
from fedsift.runtime.exchange import Exchange, are_valid_secrets


def masked_sum(exchange: Exchange) -> ExactSum:
    """Take both steps of the protocol. Only the total can be checked, and no site's part.

    Args:
        exchange: The exchange, which records who has answered and any fault.

    Returns:
        The sum of the sites' arrays. It is meaningless if the exchange does not count.
    """
    total = ExactSum()
    plain_call = exchange.call
    keys = _keys_of_hosted_sites(exchange)
    exchange.hosts = {site: exchange.hosts[site] for site in keys}
    if len(keys) < plain_call.least:
        return total

    # Step 1: each site sends its masked terms, and the shares of its self mask.
    question = replace(plain_call, run=exchange.transport.run).digest()
    nonce = secrets.token_hex(16)
    spec = MaskSpec(nonce=nonce, question=question, keys=keys, least=plain_call.least)
    exchange.call = replace(plain_call, masks=spec.model_dump_json())
    shares: dict[str, Secrets] = {}
    for reply in exchange.ask_each_site():
        total.add(reply.tensors)
        for site in reply.values:
            shares[site] = reply.secrets

    if exchange.earlier_sites and set(exchange.earlier_sites) < keys.keys():
        _restart_among_earlier_sites(exchange, plain_call)
        return masked_sum(exchange)

    # Step 2: the sites that have answered help to take off the masks that remain.
    if len(shares) >= spec.least:
        _take_masks_off(exchange, total, spec, shares)
    return total


def _keys_of_hosted_sites(exchange: Exchange) -> Secrets:
    """Return the public keys of the exchange's sites, without any site that has no valid one.

    A site is asked for its key once in a run.
    """
    public_keys = exchange.transport.public_keys
    unknown = exchange.hosts.keys() - public_keys.keys()
    for site, answer in _ask_for_secrets(exchange, Call(PUBLIC_KEY), unknown).items():
        public_keys[site] = answer[site]
    return {site: public_keys[site] for site in sorted(exchange.hosts) if site in public_keys}


def _restart_among_earlier_sites(exchange: Exchange, plain_call: Call) -> None:
    """Reset an exchange to the sites that answered its question before the run was stopped."""
    earlier = exchange.earlier_sites
    for site in exchange.hosts:
        if site in earlier:
            exchange.failures.pop(site, None)
        else:
            exchange.failures[site] = "it was absent when this sum was first asked for"
    exchange.hosts = {site: exchange.hosts[site] for site in earlier}
    exchange.call = plain_call
    exchange.values = {}
    exchange.saved = []
    exchange.logged = {}


def _take_masks_off(
    exchange: Exchange, total: ExactSum, spec: MaskSpec, shares: dict[str, Secrets]
) -> None:
    """Unmask ``total`` in place and check it, or record the exchange's fault."""
    answered = list(shares)
    call = Call(
        UNMASK, exchange.call.round, masks=exchange.call.masks, fields={"answered": answered}
    )
    revealed = _ask_for_secrets(exchange, call, [] if spec.needs_all else answered)
    try:
        unmask(total.partial, spec, shares, revealed)
        exchange.check_contents(total.partial, answered, SCALE)
    except InvalidResult as error:
        exchange.fault = f"The masked sum is invalid: {error}."
        failed = [site for site in answered if site in exchange.failures]
        if failed:
            exchange.fault += f" {failed[0]}: {exchange.failures[failed[0]]}"
        return
    for site in answered:  # one that has died since it answered is still in the total
        exchange.failures.pop(site, None)


def _ask_for_secrets(exchange: Exchange, call: Call, sites: Iterable[str]) -> dict[str, Secrets]:
    """Make one of the protocol's own calls, and return the valid answers by site."""
    sites = sorted(sites)
    calls = [(exchange.hosts[site][0], replace(call, sites={site: ()})) for site in sites]
    answers = {}
    for site, reply in zip(sites, exchange.transport.call(calls), strict=True):
        expected = [site] if call.task == PUBLIC_KEY else list(exchange.hosts)
        if are_valid_secrets(reply.secrets, expected, call.task):
            answers[site] = reply.secrets
        else:
            exchange.failures[site] = reply.failures.get(site, "its keys are invalid")
    return answers
