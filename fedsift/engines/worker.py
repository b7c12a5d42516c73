"""A worker: the ClientApp, with its node resident."""

import tempfile
from pathlib import Path
from typing import Any

from flwr.app import Context, Message, RecordDict

from fedsift.client.app import create_client_app
from fedsift.client.node import Node
from fedsift.config.parse import parse
from fedsift.data.site_data import SiteData
from fedsift.engines import parcels
from fedsift.messages.records import Order
from fedsift.models.card import ModelCard
from fedsift.store.run_folder import RunFolder


class Worker:
    def __init__(
        self, settings: dict[str, Any], card: ModelCard, sites: dict[str, SiteData], out: Path
    ) -> None:
        self._folder = RunFolder(out, list(sites))
        node = Node(parse(settings), card, sites, self._folder.site)
        self._app = create_client_app(lambda order, context: node.serve(order))

    def handle(self, message: Message) -> Message:
        address = message.metadata
        context = Context(address.run_id, address.dst_node_id, {}, RecordDict(), {})
        return self._app(message, context)

    def handle_afar(
        self, message: Message, parcel: parcels.Parcel
    ) -> tuple[Message, parcels.Parcel]:
        """Do the same with a scratch folder in the run folder's place, and return what is new."""
        with tempfile.TemporaryDirectory(prefix="fedsift-sites-") as scratch:
            self._folder.path = Path(scratch)
            parcels.unpack(self._folder, parcel)
            reply, order = self.handle(message), Order.from_record(message.content)
            return reply, parcels.returning(self._folder, order, parcel)
