"""Run fedsift with each site in a process of its own, on its own machine if need be.

A deployment has four kinds of service::

    submit ──► SuperLink ◄── gate ◄── site, site, ...

``submit`` starts the run and follows it. Flower's SuperLink runs the ServerApp and holds its
messages. The gate is the only service that sites can reach. A site is a node with a ClientApp.

Start with `services`, which defines them and runs them as processes. Then:

- `network` carries messages between a site and the SuperLink, and `run` has a run's two ends.
- `setup` writes a deployment's `folder` and changes it. `docker` writes its compose file and image.
- `inspection` checks a site, and reports a run's status.
- `commands` has the command lines. Their Python forms are the names in ``__all__``.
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
    "accept": "setup.acceptance",
    "add": "setup.addition",
    "check": "inspection.site_check",
    "init": "api",
    "make_key": "setup.acceptance",
    "remove": "setup.removal",
    "renew": "setup.renewal",
    "status": "inspection.status_report",
    "up": "api",
    "upgrade": "setup.upgrading",
}

if TYPE_CHECKING:
    from fedsift.deploy.api import init, up
    from fedsift.deploy.inspection.site_check import check
    from fedsift.deploy.inspection.status_report import status
    from fedsift.deploy.setup.acceptance import accept, make_key
    from fedsift.deploy.setup.addition import add
    from fedsift.deploy.setup.removal import remove
    from fedsift.deploy.setup.renewal import renew
    from fedsift.deploy.setup.upgrading import upgrade
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'fedsift.deploy' has no attribute {name!r}")
        return getattr(import_module(f"fedsift.deploy.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
