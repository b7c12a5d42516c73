"""A worker: the ClientApp, with its node resident."""

from pathlib import Path
from typing import Any

from flwr.app import Context, Message, RecordDict

from fedsift.client.app import create_client_app
from fedsift.client.node import Node
from fedsift.config.parse import parse
from fedsift.data.site_data import SiteData
from fedsift.models.card import ModelCard
from fedsift.store.run_folder import RunFolder


class Worker:
    def __init__(
        self, settings: dict[str, Any], card: ModelCard, sites: dict[str, SiteData], out: Path
    ) -> None:
        node = Node(parse(settings), card, sites, RunFolder(out, list(sites)).site)
        self._app = create_client_app(lambda order, context: node.serve(order))

    def handle(self, message: Message) -> Message:
        address = message.metadata
        context = Context(address.run_id, address.dst_node_id, {}, RecordDict(), {})
        return self._app(message, context)
