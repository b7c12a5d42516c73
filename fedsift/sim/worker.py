"""A worker: the ClientApp, with its node resident."""

import tempfile
from pathlib import Path
from typing import Any

from flwr.app import Context, Message, RecordDict

from fedsift.client.app import create_client_app
from fedsift.client.node import Node
from fedsift.config.parse import parse
from fedsift.data.site_data import SiteData
from fedsift.models.spec import ModelSpec
from fedsift.runtime.records import Call
from fedsift.sim import site_files
from fedsift.store.run_folder import RunFolder
from fedsift.strategies.choice import served


class Worker:
    def __init__(
        self, settings: dict[str, Any], spec: ModelSpec, sites: dict[str, SiteData], out: Path
    ) -> None:
        self._folder = RunFolder(out, list(sites))
        config = parse(settings)
        node = Node(config, spec, sites, self._folder.site, *served(config))
        self._app = create_client_app(lambda call, context: node.serve(call))

    def handle(self, message: Message) -> Message:
        address = message.metadata
        context = Context(address.run_id, address.dst_node_id, {}, RecordDict(), {})
        return self._app(message, context)

    def handle_remote(
        self, message: Message, files: site_files.SiteFiles
    ) -> tuple[Message, site_files.SiteFiles]:
        """Do the same with a scratch folder in the run folder's place, and return what is new."""
        with tempfile.TemporaryDirectory(prefix="fedsift-sites-") as scratch:
            self._folder.path = Path(scratch)
            site_files.unpack(self._folder, files)
            reply, call = self.handle(message), Call.from_record(message.content)
            return reply, site_files.returning(self._folder, call, files)
