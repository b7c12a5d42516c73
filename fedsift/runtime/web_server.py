"""The web server of the SuperLink and of the gate."""

import sys
from contextlib import suppress
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

# Longer than any client's, which would otherwise send into a closing connection.
_KEEP_ALIVE_SECONDS = 120


def serve_app(app: ASGIApp, host: str, port: int, keys: Path | None) -> None:
    """Serve a web app until the process is stopped. Any open calls are then cancelled.

    Args:
        app: The app.
        host: The address on which it listens.
        port: Its port.
        keys: The server's keys/ folder, or None to do without TLS.
    """
    _allow_many_connections()
    config = uvicorn.Config(
        app,
        host=host,
        port=port,
        ssl_certfile=keys / "server.pem" if keys else None,
        ssl_keyfile=keys / "server.key" if keys else None,
        log_level="warning",
        server_header=False,
        date_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = uvicorn.Server(config)
    server.force_exit = True  # It would wait for the pulls, of which some are always open.
    server.run()


def _allow_many_connections() -> None:
    """Raise the limit on open files as far as it goes. The usual 1,024 would do for 250 sites."""
    if sys.platform != "win32":
        import resource

        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):  # macOS refuses an infinite limit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
