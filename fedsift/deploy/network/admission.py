"""Which keys the gate admits: those that are in the server's keys/sites/ at this moment."""

import logging
import time
from pathlib import Path

from fedsift.core.errors import InputError
from fedsift.deploy.folder.keys import registered_sites, server_public_key

_REREAD_SECONDS = 1  # after which an added key is admitted, and a removed one is not

log = logging.getLogger(__name__)


class Admission:
    """The admitted keys. Each is in PEM, as a call's signature names it.

    Args:
        keys: The server's keys/ folder, or None to admit any key, under an empty name.
    """

    def __init__(self, keys: Path | None) -> None:
        self._keys = keys
        self._names = registered_sites(keys) if keys else {}
        self._read_at = time.monotonic()
        self._last_problem = ""

    def names(self) -> dict[bytes, str]:
        """Return the sites' names by their keys. While a file is unreadable, they do not change."""
        if self._keys and time.monotonic() - self._read_at > _REREAD_SECONDS:
            self._read_at = time.monotonic()
            try:
                self._names = registered_sites(self._keys)
            except (InputError, OSError) as problem:
                if str(problem) != self._last_problem:
                    log.error("The admitted sites stay as they were: %s", problem)
                self._last_problem = str(problem)
        return self._names

    def name_of(self, key: bytes) -> str:
        """Return the name of the site with this key. Raise `PermissionError` if there is none."""
        if not self._keys:
            return ""
        name = self.names().get(key)
        if name is None:
            raise PermissionError(
                "it does not admit this site's key. Its operator can, with `fedsift deploy add`"
            )
        return name

    def check_site(self, key: bytes) -> None:
        """Raise `PermissionError` unless the key is a site's."""
        self.name_of(key)

    def check_observer(self, key: bytes) -> None:
        """Raise `PermissionError` unless the key is a site's, or the server's own."""
        if self._keys and key == server_public_key(self._keys):
            return
        self.check_site(key)
