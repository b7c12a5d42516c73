"""Masked sums (Bonawitz et al., CCS 2017): the server learns the total, and no site's part.

1. Each pair of sites derives a mask from their keys. One adds it to its 64-bit terms and the
   other subtracts it. Each site also adds a mask of its own, and sends every site a share of that
   mask's seed, under a one-time pad.
2. The server says who has answered. For each of those, a site reveals the pad. For each of the
   others, it reveals the seed of their common mask. It never reveals both, so an answer that comes
   late stays hidden by its own mask.

A sum that needs all of its sites has no own masks and no second step. Every seed and pad is
derived from the whole `MaskSpec`, so none says anything of another sum's.

Two totals of one question over different sites would differ by single sites' parts. So a deployed
site answers a question for one set of sites only, even after a restart.
"""

import hashlib
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Protocol

import numpy as np
import torch
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from pydantic import BaseModel, ConfigDict

from fedsift.core.errors import Refusal, some
from fedsift.core.exact_sum import ExactSum
from fedsift.core.seeds import generator
from fedsift.core.task import InvalidResult
from fedsift.core.tensors import Tensors
from fedsift.messages import Call, Reply
from fedsift.privacy import secret_sharing

PUBLIC_KEY, UNMASK = "public_key", "unmask"  # the protocol's own calls
CHECK = "$check"  # a masked zero, whose total shows whether the masks have cancelled

Key = ec.EllipticCurvePrivateKey
Secrets = dict[str, str]  # by site, in hexadecimal
Serve = Callable[[Call], Reply]


class MaskSpec(BaseModel):
    """One sum. Its masks cancel only among sites that were all told the same."""

    model_config = ConfigDict(frozen=True)

    nonce: str
    question: str  # `Call.digest`
    keys: dict[str, str]  # each site's public one
    least: int  # the sites that must answer

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.model_dump_json().encode()).digest()

    @property
    def needs_all(self) -> bool:
        return self.least >= len(self.keys)


class MaskLog(Protocol):
    """A site's memory of its masks, which outlasts its process. Each method may raise `Refusal`."""

    def use_masks(self, digest: bytes) -> None: ...

    def note_question(self, digest: bytes, question: bytes, sites: list[str]) -> list[str]: ...

    def reveal_masks(self, digest: bytes, answered: list[str]) -> None: ...


@dataclass(frozen=True)
class SiteMasks:
    """A site's side of the protocol."""

    name: str
    key: Key
    roster: Mapping[str, ec.EllipticCurvePublicKey] | None = None  # not from the server
    log: MaskLog | None = None  # a simulation has none

    def serve(self, call: Call, serve: Serve) -> Reply:
        """Answer a call that `involves_masks`. In a sum, mask what ``serve`` answers.

        If the question has had a total over other sites before, the reply is a failure. Its
        ``earlier_sites`` are those among which the server may ask again.
        """
        if call.task == PUBLIC_KEY:
            return self._reply({self.name: _text(self.key.public_key())})
        spec = self._checked(MaskSpec.model_validate_json(call.masks))
        if call.task == UNMASK:
            return self._reply(self._revealed(spec, call.fields["answered"]))
        if (spec.question, spec.least) != (call.digest(), call.least):
            raise Refusal("the masks are not those of what it is asked.")
        sites = sorted(spec.keys)
        if self.log:
            self.log.use_masks(spec.digest)
            earlier = self.log.note_question(spec.digest, _question(call), sites)
            if earlier != sites:
                reason = f"it has answered this before, and does so only among {some(earlier)}"
                return Reply(failures={self.name: reason}, earlier_sites=earlier)
        reply = serve(call)
        if not reply.values:
            return reply
        if self.log and spec.needs_all:  # without a second step, the answer opens the total
            self.log.reveal_masks(spec.digest, sites)
        return self._masked(reply, spec)

    def _checked(self, spec: MaskSpec) -> MaskSpec:
        known = {site: _text(key) for site, key in (self.roster or {}).items()} or spec.keys
        known = known | {self.name: _text(self.key.public_key())}
        for site in [self.name, *spec.keys]:
            if site not in known or spec.keys.get(site) != known[site]:
                raise Refusal(f"the key given for {site} is not the one in its roster.")
        if not 2 <= spec.least <= len(spec.keys):
            raise Refusal("a masked sum needs two sites or more.")
        return spec

    def _masked(self, reply: Reply, spec: MaskSpec) -> Reply:
        (terms := ExactSum()).add(reply.tensors | {CHECK: torch.zeros(1)})
        for site in spec.keys.keys() - {self.name}:
            _add_mask(terms.partial, self._secret(spec, site, "mask"), _sign(self.name, site))
        shares = {}
        if not spec.needs_all:
            _add_mask(terms.partial, seed := secrets.randbelow(secret_sharing.PRIME), 1)
            split = secret_sharing.split(seed, len(spec.keys), spec.least)
            for site, share in zip(spec.keys, split, strict=True):
                shares[site] = f"{share ^ self._secret(spec, site, f'pad of {self.name}'):x}"
        return replace(reply, tensors=terms.partial, secrets=shares)

    def _revealed(self, spec: MaskSpec, answered: list[str]) -> Secrets:
        present = spec.keys.keys() & answered
        if spec.needs_all or self.name not in present or len(present) < spec.least:
            raise Refusal(f"it unmasks no sum of fewer than {spec.least} sites.")
        if self.log:
            self.log.reveal_masks(spec.digest, sorted(present))
        purposes = {site: f"pad of {site}" if site in present else "mask" for site in spec.keys}
        return {site: f"{self._secret(spec, site, use):x}" for site, use in purposes.items()}

    def _secret(self, spec: MaskSpec, site: str, purpose: str) -> int:
        """Return 256 bits that only this site and that one can derive."""
        derive = HKDF(hashes.SHA256(), 32, spec.digest, f"fedsift {purpose}".encode()).derive
        return int.from_bytes(derive(_agreed(self.key, spec.keys[site])))

    def _reply(self, found: Secrets) -> Reply:
        return Reply(values={self.name: {}}, secrets=found)


def _question(call: Call) -> bytes:
    """Return a digest of what is asked. With the same model, a later round asks the same."""
    question = replace(call, round=0) if call.arrays else call
    return bytes.fromhex(question.digest())


def involves_masks(call: Call) -> bool:
    return bool(call.masks) or call.task == PUBLIC_KEY


def unmask(
    total: Tensors, spec: MaskSpec, shares: Mapping[str, Secrets], revealed: Mapping[str, Secrets]
) -> None:
    """At the server: take the remaining masks off a total, in place, or raise `InvalidResult`.

    ``shares`` came with the sites' answers, and ``revealed`` is from the second step.
    """
    if not spec.needs_all:
        absent, holders = spec.keys.keys() - shares.keys(), list(revealed)[: spec.least]
        if len(holders) < spec.least or (absent and len(revealed) < len(shares)):
            raise InvalidResult("too few sites were left to take the masks off")
        places = [[*spec.keys].index(site) + 1 for site in holders]
        opened = [
            [int(own[holder], 16) ^ int(revealed[holder][site], 16) for holder in holders]
            for site, own in shares.items()
        ]
        for seed in secret_sharing.combine(places, opened):
            _add_mask(total, seed, -1)
        for site, own in revealed.items():
            for other in absent:
                _add_mask(total, int(own[other], 16), _sign(other, site))
    if total.pop(CHECK).any():
        raise InvalidResult("the masks do not cancel")


def _text(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(forms.Encoding.X962, forms.PublicFormat.CompressedPoint).hex()


def serve_simulated(seed: int, serve: Serve, call: Call) -> Reply:
    """Any worker may serve a simulated site, so its key follows from the seed."""
    if not involves_masks(call):
        return serve(call)
    (site,) = call.sites
    return SiteMasks(site, _simulated_key(seed, site)).serve(call, serve)


@lru_cache(maxsize=1024)
def _simulated_key(seed: int, site: str) -> Key:
    number = int.from_bytes(generator(seed, "key", site).bytes(31))
    return ec.derive_private_key(number + 1, ec.SECP256R1())


@lru_cache(maxsize=4096)
def _agreed(key: Key, public: str) -> bytes:
    theirs = ec.EllipticCurvePublicKey.from_encoded_point(key.curve, bytes.fromhex(public))
    return key.exchange(ec.ECDH(), theirs)


def _sign(site: str, other: str) -> int:
    return 1 if site < other else -1


def _add_mask(terms: Tensors, seed: int, sign: int) -> None:
    """Add or subtract ChaCha20's stream, in place and modulo 2⁶⁴."""
    stream = Cipher(algorithms.ChaCha20(seed.to_bytes(32), bytes(16)), None).encryptor()
    for name in sorted(terms):
        values = terms[name].numpy()
        mask = np.frombuffer(stream.update(bytes(values.nbytes)), "<i8").reshape(values.shape)
        (np.add if sign > 0 else np.subtract)(values, mask, out=values)
