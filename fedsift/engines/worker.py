"""A worker: the ClientApp with its node in memory, and the files that it needs on a cluster.

A cluster's worker may not see the run folder, so the sites' files travel with each message. The
run folder stays their only home, and a worker can be lost at any moment.
"""

import tempfile
from pathlib import Path
from typing import Any

from flwr.app import Context, Message, RecordDict

from fedsift.client.node import Node, create_client_app
from fedsift.config.parse import parse
from fedsift.core.errors import StoreError
from fedsift.data.site_data import SiteData
from fedsift.messages import Call, Reply
from fedsift.models.spec import ModelSpec
from fedsift.privacy.masks import serve_simulated
from fedsift.store.files import batched_writes, write_durably
from fedsift.store.run_folder import RunFolder
from fedsift.strategies.choice import served

SiteFiles = dict[str, dict[str, bytes]]
"""By site, its files by name."""


def outgoing(folder: RunFolder, call: Call) -> SiteFiles:
    """Return the state that each site is to go on from, and any audit of a stopped run."""
    by_site: SiteFiles = {}
    for site, versions in call.sites.items():
        files = folder.site(site).saved_audits()
        if versions and versions[0]:
            path = folder.site(site).state_path(versions[0])
            files[path.name] = _read(path)
        by_site[site] = files
    return by_site


def unpack(folder: RunFolder, by_site: SiteFiles) -> None:
    with batched_writes():
        for site, files in by_site.items():
            for name, content in files.items():
                write_durably(folder.site(site).path / name, content)


def returning(folder: RunFolder, call: Call, received: SiteFiles) -> SiteFiles:
    """Return what the sites have written into a worker's scratch folder."""
    written: SiteFiles = {}
    for site in call.sites:
        for path in folder.site(site).path.glob("[!.]*"):
            content = _read(path)
            if content != received.get(site, {}).get(path.name):
                written.setdefault(site, {})[path.name] = content
    return written


def store(folder: RunFolder, call: Call, sent: SiteFiles, by_site: SiteFiles) -> None:
    """Leave the run folder as the sites would have, had they written there.

    Raises:
        StoreError: A person has changed an audit since it was ``sent``.
    """
    for site, files in by_site.items():
        own = folder.site(site)
        if own.audit_path.name in files and not own.saved_audits().items() <= sent[site].items():
            raise StoreError(f"{own.audit_path} was changed while the run went on.")
    unpack(folder, by_site)
    for site in by_site:
        folder.site(site).keep_only({call.exchange, *call.sites[site]})


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise StoreError(f"{path} is missing or damaged ({error.strerror}).") from None


def _serve(node: Node, call: Call) -> Reply:
    """Write all the sites' files as one batch, which is on disk before the reply leaves."""
    try:
        with batched_writes():
            return serve_simulated(node.config.seed, node.serve, call)
    except StoreError as error:
        return Reply(failures={next(iter(call.sites)): str(error)}, disk_failed=True)


class Worker:
    def __init__(
        self, settings: dict[str, Any], spec: ModelSpec, sites: dict[str, SiteData], out: Path
    ) -> None:
        self._folder = RunFolder(out, list(sites))
        config = parse(settings)
        node = Node(config, spec, sites, self._folder.site, *served(config))
        self._app = create_client_app(lambda call, _: _serve(node, call))

    def handle(self, message: Message) -> Message:
        address = message.metadata
        context = Context(address.run_id, address.dst_node_id, {}, RecordDict(), {})
        return self._app(message, context)

    def handle_remote(self, message: Message, files: SiteFiles) -> tuple[Message, SiteFiles]:
        """Do the same with a scratch folder in the run folder's place, and return what is new."""
        with tempfile.TemporaryDirectory(prefix="fedsift-sites-") as scratch:
            self._folder.path = Path(scratch)
            unpack(self._folder, files)
            reply, call = self.handle(message), Call.from_record(message.content)
            return reply, returning(self._folder, call, files)
