"""The ClientApp."""

from collections.abc import Callable

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedsift.client.node import Node
from fedsift.messages.records import Order


def create_client_app(find_node: Callable[[str, str], Node]) -> ClientApp:
    """``find_node`` returns the resident node for a run's settings (JSON) and its folder."""
    app = ClientApp()

    @app.train()
    @app.evaluate()
    @app.query()
    def serve(message: Message, context: Context) -> Message:
        order = Order.from_record(message.content)
        reply = find_node(order.settings, order.out).serve(order)
        return Message(reply.to_record(), reply_to=message)

    return app
