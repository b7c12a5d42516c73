"""Masked sums (Bonawitz et al., CCS 2017): the server learns the total, and no site's part.

1. Each pair of sites derives a *pair mask* from their keys. One adds it to its 64-bit terms and the
   other subtracts it. Each site also adds a *self mask*, and sends every site a share of that
   mask's seed, encrypted with a one-time pad.
2. The server says who has answered. For each of those, a site reveals the pad. For each of the
   others, it reveals the seed of their pair mask. It never reveals both, so an answer that comes
   late stays hidden by its self mask.

A sum that needs all of its sites has no self masks and no second step. Every seed and pad is
derived from the whole `MaskSpec`, so none says anything about those of another sum.

The second step cannot travel with the server's next request, which is computed from the total. Nor
can it be skipped when all sites happen to answer: a site must choose its masks before that is
known, and without a self mask a late answer would show beside the total of the others.

Two totals of one question over different sites would differ by single sites' parts. So a deployed
site answers a question for one set of sites only, even after a restart.

`SiteMasks` is a site's side of the protocol, and `unmask` is the server's arithmetic.
`runtime.masked_sum` sends the server's messages.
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
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from pydantic import BaseModel, ConfigDict

from fedsift.core.errors import Refusal, some
from fedsift.core.exact_sum import ExactSum
from fedsift.core.seeds import generator
from fedsift.core.task import InvalidResult
from fedsift.core.tensors import Tensors
from fedsift.messages import Call, Reply
from fedsift.privacy import secret_sharing

# The protocol's own calls, which take the place of a task's name.
PUBLIC_KEY = "public_key"
UNMASK = "unmask"

CHECK = "$check"  # a masked zero, whose total shows whether the masks have cancelled

Key = ec.EllipticCurvePrivateKey
Secrets = dict[str, str]  # keys, shares, pads or seeds: by site, in hexadecimal
Serve = Callable[[Call], Reply]


class MaskSpec(BaseModel):
    """The terms of one masked sum. Masks cancel only among sites that were sent the same terms.

    Attributes:
        nonce: Random text, which makes the masks of each sum new.
        question: The `Call.digest` of what is asked.
        keys: The public key of each site that is asked.
        least: The minimum number of sites that must answer.
    """

    model_config = ConfigDict(frozen=True)

    nonce: str
    question: str
    keys: dict[str, str]
    least: int

    @cached_property
    def digest(self) -> bytes:
        """The hash of all these terms."""
        return hashlib.sha256(self.model_dump_json().encode()).digest()

    @property
    def needs_all(self) -> bool:
        """Whether every site must answer, so that there is no second step."""
        return self.least >= len(self.keys)


class MaskLog(Protocol):
    """A site's record of its masks, which outlasts its process. Each method may raise `Refusal`."""

    def use_masks(self, digest: bytes) -> None:
        """Record that the masks of this `MaskSpec.digest` are used. They may be used only once."""

    def note_question(self, digest: bytes, question: bytes, sites: list[str]) -> list[str]:
        """Record a question, and return the sites among which it may be answered."""

    def reveal_masks(self, digest: bytes, answered: list[str]) -> None:
        """Record that the server is enabled to read the total over these sites."""


@dataclass(frozen=True)
class SiteMasks:
    """A site's side of the protocol.

    Attributes:
        name: The site's name.
        key: Its private key.
        roster: The sites' public keys, from a source other than the server. Without a roster, the
            site takes the server's word for them.
        log: Its record of earlier sums. A simulation keeps none.
    """

    name: str
    key: Key
    roster: Mapping[str, ec.EllipticCurvePublicKey] | None = None
    log: MaskLog | None = None

    def serve(self, call: Call, serve: Serve) -> Reply:
        """Answer a call that `involves_masks`. For a sum, mask the answer that ``serve`` gives.

        If the question has had a total over other sites before, the reply is a failure. Its
        ``earlier_sites`` are those among which the server may ask again.
        """
        if call.task == PUBLIC_KEY:
            return self._reply_with({self.name: _as_hex(self.key.public_key())})
        spec = MaskSpec.model_validate_json(call.masks)
        self._check_spec(spec)
        if call.task == UNMASK:
            return self._reply_with(self._reveal(spec, call.fields["answered"]))
        return self._answer_sum(call, spec, serve)

    def _check_spec(self, spec: MaskSpec) -> None:
        if self.roster:
            trusted_keys = {site: _as_hex(key) for site, key in self.roster.items()}
        else:
            trusted_keys = dict(spec.keys)
        trusted_keys[self.name] = _as_hex(self.key.public_key())
        for site in [self.name, *spec.keys]:
            if site not in trusted_keys or spec.keys.get(site) != trusted_keys[site]:
                raise Refusal(
                    f"the key given for {site} is not the one in its roster. If the members or "
                    "their keys have changed, the server's operator sends it server/roster.txt, "
                    "and the site runs `fedsift deploy accept` on that file."
                )
        if not 2 <= spec.least <= len(spec.keys):
            raise Refusal("a masked sum needs two sites or more.")

    def _answer_sum(self, call: Call, spec: MaskSpec, serve: Serve) -> Reply:
        """Take step 1."""
        if spec.question != call.digest() or spec.least != call.least:
            raise Refusal("the masks are not those of what it is asked.")
        sites = sorted(spec.keys)
        if self.log:
            self.log.use_masks(spec.digest)
            earlier = self.log.note_question(spec.digest, _question_digest(call), sites)
            if earlier != sites:
                reason = f"it has answered this before, and does so only among {some(earlier)}"
                return Reply(failures={self.name: reason}, earlier_sites=earlier)

        reply = serve(call)
        if not reply.values:  # the task has failed
            return reply
        if self.log and spec.needs_all:  # without a second step, the answer opens the total
            self.log.reveal_masks(spec.digest, sites)
        return self._masked(reply, spec)

    def _masked(self, reply: Reply, spec: MaskSpec) -> Reply:
        fixed_point = ExactSum()
        fixed_point.add(reply.tensors | {CHECK: torch.zeros(1)})
        terms = fixed_point.partial
        for other in spec.keys.keys() - {self.name}:
            _add_mask(terms, self._pair_seed(spec, other), _sign(self.name, other))

        encrypted_shares = {}
        if not spec.needs_all:
            self_seed = secrets.randbelow(secret_sharing.PRIME)
            _add_mask(terms, self_seed, 1)
            shares = secret_sharing.split(self_seed, len(spec.keys), spec.least)
            for holder, share in zip(spec.keys, shares, strict=True):
                pad = self._pad(spec, holder, owner=self.name)
                encrypted_shares[holder] = f"{share ^ pad:x}"
        return replace(reply, tensors=terms, secrets=encrypted_shares)

    def _reveal(self, spec: MaskSpec, answered: list[str]) -> Secrets:
        """Take step 2: return a pad for each site that answered, and a seed for each other."""
        present = spec.keys.keys() & answered
        if spec.needs_all or self.name not in present or len(present) < spec.least:
            raise Refusal(f"it unmasks no sum of fewer than {spec.least} sites.")
        if self.log:
            self.log.reveal_masks(spec.digest, sorted(present))
        revealed = {}
        for other in spec.keys:
            if other in present:
                revealed[other] = f"{self._pad(spec, other, owner=other):x}"
            else:
                revealed[other] = f"{self._pair_seed(spec, other):x}"
        return revealed

    def _pair_seed(self, spec: MaskSpec, other: str) -> int:
        return self._derive(spec, other, "mask")

    def _pad(self, spec: MaskSpec, other: str, owner: str) -> int:
        """Return the pad on the share of ``owner``'s seed that passes between the two sites."""
        return self._derive(spec, other, f"pad of {owner}")

    def _derive(self, spec: MaskSpec, other: str, purpose: str) -> int:
        """Return 256 bits that only this site and the other can derive."""
        derivation = HKDF(hashes.SHA256(), 32, spec.digest, f"fedsift {purpose}".encode())
        return int.from_bytes(derivation.derive(_shared_key(self.key, spec.keys[other])))

    def _reply_with(self, content: Secrets) -> Reply:
        return Reply(values={self.name: {}}, secrets=content)


def involves_masks(call: Call) -> bool:
    """Say whether a call is one for `SiteMasks.serve`."""
    return bool(call.masks) or call.task == PUBLIC_KEY


def serve_simulated(seed: int, serve: Serve, call: Call) -> Reply:
    """Serve a simulated site, through its masks if the call involves any.

    Any worker may serve the site, so its key follows from the run's seed.
    """
    if not involves_masks(call):
        return serve(call)
    (site,) = call.sites
    return SiteMasks(site, _simulated_key(seed, site)).serve(call, serve)


def unmask(
    total: Tensors, spec: MaskSpec, shares: Mapping[str, Secrets], revealed: Mapping[str, Secrets]
) -> None:
    """At the server: take the masks that have not cancelled off a total, in place.

    Args:
        total: The sum of the sites' masked terms.
        spec: The terms of the sum.
        shares: By site in the total, the encrypted shares that came with its answer.
        revealed: By site, its answer in the second step.

    Raises:
        InvalidResult: If too few sites took the second step, or the masks do not cancel.
    """
    if not spec.needs_all:
        absent = spec.keys.keys() - shares.keys()
        lacks_shares = len(revealed) < spec.least
        lacks_pair_seeds = bool(absent) and len(revealed) < len(shares)
        if lacks_shares or lacks_pair_seeds:
            raise InvalidResult("too few sites were left to take the masks off")
        for seed in _self_seeds(spec, shares, revealed):
            _add_mask(total, seed, -1)
        for site, pair_seeds in revealed.items():
            for other in absent:  # add the half of the pair mask that never came
                _add_mask(total, int(pair_seeds[other], 16), _sign(other, site))
    if total.pop(CHECK).any():
        raise InvalidResult("the masks do not cancel")


def _self_seeds(
    spec: MaskSpec, shares: Mapping[str, Secrets], revealed: Mapping[str, Secrets]
) -> list[int]:
    """Decrypt enough shares of each site's self mask, and return the seeds."""
    holders = list(revealed)[: spec.least]
    points = [list(spec.keys).index(holder) + 1 for holder in holders]
    decrypted = []
    for owner, encrypted in shares.items():
        decrypted.append(
            [int(encrypted[holder], 16) ^ int(revealed[holder][owner], 16) for holder in holders]
        )
    return secret_sharing.combine(points, decrypted)


def _add_mask(terms: Tensors, seed: int, sign: int) -> None:
    """Add or subtract ChaCha20's stream, in place and modulo 2⁶⁴."""
    stream = Cipher(algorithms.ChaCha20(seed.to_bytes(32), bytes(16)), None).encryptor()
    for name in sorted(terms):
        values = terms[name].numpy()
        mask = np.frombuffer(stream.update(bytes(values.nbytes)), "<i8").reshape(values.shape)
        if sign > 0:
            values += mask
        else:
            values -= mask


def _sign(site: str, other: str) -> int:
    """Return 1 if ``site`` adds the pair mask that it has with ``other``, and else -1."""
    return 1 if site < other else -1


def _question_digest(call: Call) -> bytes:
    """Return a hash of what is asked. With the same model, a later round asks the same."""
    question = replace(call, round=0) if call.arrays else call
    return bytes.fromhex(question.digest())


def _as_hex(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(Encoding.X962, PublicFormat.CompressedPoint).hex()


@lru_cache(maxsize=4096)
def _shared_key(key: Key, public_hex: str) -> bytes:
    """Return the Diffie-Hellman secret of a private key and another site's public key."""
    public = ec.EllipticCurvePublicKey.from_encoded_point(key.curve, bytes.fromhex(public_hex))
    return key.exchange(ec.ECDH(), public)


@lru_cache(maxsize=1024)
def _simulated_key(seed: int, site: str) -> Key:
    number = int.from_bytes(generator(seed, "key", site).bytes(31))
    return ec.derive_private_key(number + 1, ec.SECP256R1())
