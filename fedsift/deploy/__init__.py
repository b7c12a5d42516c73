"""Run fedsift with each site in a process of its own, on its own machine if need be.

A deployment has four kinds of service::

    submit ──► SuperLink ◄── gate ◄── site, site, ...

``submit`` starts the run and follows it. Flower's SuperLink runs the ServerApp and holds its
messages. The gate is the only service that sites can reach. A site is a node with a ClientApp.

Start with `services`, which defines them, and `commands`, which has their command lines. Then:

- Setting up: `creation` writes a deployment's folder, with its `manifest`, `keys` and `compose`.
- Changing it: `membership` adds and removes sites, `renewal` replaces the server's certificate, and
  `upgrading` rewrites the `generated` files. Each ends in a `roster`, for a site's `acceptance`.
- Starting: Docker Compose runs the services, or `local` does, as child `processes` that its
  `launcher` forks. Beside the SuperLink, the `executor` forks each run's ServerApp.
- In a container: the `image`'s `entrypoint` runs first, and `file_copy` brings in edited files.
- The services' own code: `submit`, `gate` and `site`.
- Looking: `site_check` checks a site, by its `data_check`, which the `start_check` also runs.
  `status_report` reads the `progress_file`, which `recording` keeps. Each site has a `guide`.
- The run: `server` and `host` are its two ends, `protocol` is what they say to each other, and
  `rules` is what a site insists on.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "accept",
    "add",
    "check",
    "init",
    "make_key",
    "remove",
    "renew",
    "status",
    "up",
    "upgrade",
]

# The commands' Python forms are loaded on first use, so that ``fedsift --help`` is quick. No module
# may have the name of one, as importing it would hide the function.
_MODULE_OF = {
    "accept": "acceptance",
    "add": "membership",
    "check": "site_check",
    "init": "api",
    "make_key": "acceptance",
    "remove": "membership",
    "renew": "renewal",
    "status": "status_report",
    "up": "api",
    "upgrade": "upgrading",
}

if TYPE_CHECKING:
    from fedsift.deploy.acceptance import accept, make_key
    from fedsift.deploy.api import init, up
    from fedsift.deploy.membership import add, remove
    from fedsift.deploy.renewal import renew
    from fedsift.deploy.site_check import check
    from fedsift.deploy.status_report import status
    from fedsift.deploy.upgrading import upgrade
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'fedsift.deploy' has no attribute {name!r}")
        return getattr(import_module(f"fedsift.deploy.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
