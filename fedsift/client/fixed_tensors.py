"""A site's copy of the frozen and constant tensors, which no round's request holds.

Usually the site's own factory has built the same values as the server's, and a digest shows it.
Where they differ, as with pretrained weights that only the server has, the site is sent them once
and keeps them in its state. Either way it uses only values that have the server's digest.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import torch

from fedsift.config.schema import Config
from fedsift.core.errors import InputError, Refusal
from fedsift.core.site import Site
from fedsift.core.tensors import Tensors, add_prefix, sha256_of, strip_prefix
from fedsift.models.networks.network import Network, state_of
from fedsift.models.networks.pretrained import StartingWeights
from fedsift.models.networks.roles import same_bits

_STORED, _DIGEST = "$fixed", "$fixed_sha256"  # in a site's state


@dataclass(frozen=True)
class FixedTensors:
    tensors: Tensors

    @cached_property
    def sha256(self) -> str:
        return sha256_of(self.tensors).hex()


_built: WeakKeyDictionary[Network, FixedTensors] = WeakKeyDictionary()


class SiteFixedTensors:
    """Those of one site. ``network`` is its node's, which all the node's sites share."""

    def __init__(self, site: Site, network: Network, config: Config) -> None:
        self._site = site
        if network not in _built:  # which is before any site has loaded other values into it
            _built[network] = _as_built(network, config)
        self._own = _built[network]

    def agreed(self) -> Tensors:
        """Return the run's values, or refuse if the site does not have them."""
        state = self._site.state
        wanted = bytes(state[_DIGEST].tolist()).hex() if _DIGEST in state else ""

        def checked() -> Tensors:
            held = self._held()
            if held.sha256 != wanted:
                raise Refusal(
                    "its network's frozen tensors are not the run's. Resuming sends them again."
                )
            return held.tensors

        return self._site.cached(_STORED, checked, version=wanted)

    def expect(self, sha256: str) -> bool:
        """Remember the server's digest, and say whether the site's values have it."""
        self._site.store({_DIGEST: torch.tensor(list(bytes.fromhex(sha256)), dtype=torch.uint8)})
        return self._held().sha256 == sha256

    def receive(self, sent: FixedTensors) -> None:
        """Keep those of the server's values that differ from the site's own."""
        own = self._own.tensors
        if sent.tensors.keys() != own.keys():
            raise Refusal("its network has other tensors than the server's.")
        different = {name: t for name, t in sent.tensors.items() if not same_bits(t, own[name])}
        self._site.forget(*add_prefix(_STORED, own))
        self._site.store(add_prefix(_STORED, different))
        self.expect(sent.sha256)

    def _held(self) -> FixedTensors:
        stored = strip_prefix(_STORED, self._site.state)
        return FixedTensors(self._own.tensors | stored) if stored else self._own


def _as_built(network: Network, config: Config) -> FixedTensors:
    """A simulation's worker reads pretrained weights itself, to spare each site a copy on disk."""
    if config.model.pretrained and not config.data.is_deployed():
        with suppress(InputError):  # a cluster's worker may lack the file
            return FixedTensors(StartingWeights.of(network.architecture, config).fixed)
    return FixedTensors(state_of(network, network.layout.fixed))
