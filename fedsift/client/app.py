"""The ClientApp."""

from collections.abc import Callable

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedsift.runtime.records import Call, Reply


def create_client_app(serve: Callable[[Call, Context], Reply]) -> ClientApp:
    app = ClientApp()

    @app.train()
    @app.query()
    def handle(message: Message, context: Context) -> Message:
        reply = serve(Call.from_record(message.content), context)
        return Message(reply.to_record(), reply_to=message)

    return app
