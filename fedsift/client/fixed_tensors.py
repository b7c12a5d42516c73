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

# Keys of a site's state.
_RECEIVED = "$fixed"  # the prefix of the server's tensors that differ from the site's
_SERVER_DIGEST = "$fixed_sha256"


@dataclass(frozen=True)
class FixedTensors:
    """The values of a network's frozen and constant tensors, by name."""

    tensors: Tensors

    @cached_property
    def sha256(self) -> str:
        """Their digest, in hexadecimal."""
        return sha256_of(self.tensors).hex()


_built_by_network: WeakKeyDictionary[Network, FixedTensors] = WeakKeyDictionary()


class SiteFixedTensors:
    """One site's fixed tensors: those that its node has built, and any that it has received.

    Args:
        site: The site, whose state holds what it has received.
        network: The node's network, which all the node's sites share.
        config: The run's settings.
    """

    def __init__(self, site: Site, network: Network, config: Config) -> None:
        self._site = site
        # The first use comes before any site has loaded other values into the network.
        if network not in _built_by_network:
            _built_by_network[network] = _as_built(network, config)
        self._built = _built_by_network[network]

    def agreed(self) -> Tensors:
        """Return the values that the run uses.

        Raises:
            Refusal: The site's values do not have the server's digest.
        """
        server_digest = self._server_digest()

        def checked_tensors() -> Tensors:
            current = self._current()
            if current.sha256 != server_digest:
                raise Refusal(
                    "its network's frozen tensors are not the run's. Resuming sends them again."
                )
            return current.tensors

        return self._site.cached(_RECEIVED, checked_tensors, version=server_digest)

    def expect(self, sha256: str) -> bool:
        """Remember the server's digest, and say whether the site's values have it."""
        digest = torch.tensor(list(bytes.fromhex(sha256)), dtype=torch.uint8)
        self._site.store({_SERVER_DIGEST: digest})
        return self._current().sha256 == sha256

    def receive(self, sent: FixedTensors) -> None:
        """Store those of the server's values that differ from the ones that the node has built.

        Raises:
            Refusal: The server's tensors have other names than the site's.
        """
        built = self._built.tensors
        if sent.tensors.keys() != built.keys():
            raise Refusal("its network has other tensors than the server's.")
        different = {
            name: tensor
            for name, tensor in sent.tensors.items()
            if not same_bits(tensor, built[name])
        }
        self._site.forget(*add_prefix(_RECEIVED, built))
        self._site.store(add_prefix(_RECEIVED, different))
        self.expect(sent.sha256)

    def _server_digest(self) -> str:
        """Return the digest that `expect` has stored, or an empty text."""
        state = self._site.state
        if _SERVER_DIGEST not in state:
            return ""
        return bytes(state[_SERVER_DIGEST].tolist()).hex()

    def _current(self) -> FixedTensors:
        """Return the built values, with any received ones in their place."""
        received = strip_prefix(_RECEIVED, self._site.state)
        if not received:
            return self._built  # whose digest is computed once, for all the node's sites
        return FixedTensors(self._built.tensors | received)


def _as_built(network: Network, config: Config) -> FixedTensors:
    """Return the values that a node has without the server's help.

    A simulation's worker reads pretrained weights itself, to spare each site a copy on disk.
    """
    if config.model.pretrained and not config.data.is_deployed():
        with suppress(InputError):  # a cluster's worker may lack the file
            return FixedTensors(StartingWeights.of(network.architecture, config).fixed)
    return FixedTensors(state_of(network, network.layout.fixed))
