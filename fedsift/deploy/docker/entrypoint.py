"""The image's entry point: it prepares a container's process, and then runs the given command.

It settles two things that a compose file cannot know:

- The user. Keys are private to their owner, whose id in a container depends on the machine, and
  is 0 under a rootless engine. So a container starts as root, and becomes that owner here.
- The proxy. Docker passes its client's proxy and exceptions in, and a compose file could only
  replace those exceptions. Here the other services are added to them.

Every container starts with this module, so it loads no library but the standard one.
"""

import ctypes
import os
import sys
from pathlib import Path

from fedsift.core.errors import BAD_INPUT_STATUS
from fedsift.deploy.services.proxy import proxy_exceptions

OWNER_VARIABLE = "FEDSIFT_OWNER_OF"  # names the mounted path whose owner runs the command

_DIRECT_HOSTS = ("127.0.0.1", "localhost", "superlink", "gate")
_CAPABILITY_VERSION = 0x20080522  # from <linux/capability.h>
_PR_SET_NO_NEW_PRIVS = 38  # from <linux/prctl.h>


def main(command: list[str]) -> None:
    """Replace this process with the command, or exit if that could not read its files."""
    mounted = os.environ.get(OWNER_VARIABLE)
    if mounted:
        may_choose_user = os.getuid() == 0
        if may_choose_user:
            _become_owner_of(Path(mounted))
        _drop_capabilities()
        _check_readable(Path(mounted), may_choose_user)
    os.environ.update(proxy_exceptions(_DIRECT_HOSTS, os.environ))
    os.execvp(command[0], command)


def _become_owner_of(path: Path) -> None:
    status = path.stat()
    if status.st_uid != 0:
        os.setgroups([])
        os.setgid(status.st_gid)
        os.setuid(status.st_uid)


def _drop_capabilities() -> None:
    """Give up for good the right to change users, which a process that stays root would keep."""
    libc = ctypes.CDLL(None, use_errno=True)
    this_process = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0)
    empty_sets = (ctypes.c_uint32 * 6)()
    if libc.capset(this_process, empty_sets) or libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "The container cannot give up its capabilities")


def _check_readable(mounted: Path, may_choose_user: bool) -> None:
    """Exit with the remedy, unless this user can read the mounted path and any keys in it."""
    private_paths = [mounted]
    if os.access(mounted, os.R_OK) and mounted.is_dir():
        private_paths += [*mounted.glob("keys"), *mounted.glob("*.key")]
        private_paths += mounted.glob("keys/*.key")
    for path in private_paths:
        if os.access(path, os.R_OK):
            continue
        if may_choose_user:
            remedy = (
                "Give the whole folder to one user, with chown -R. If Docker runs with "
                "userns-remap, set FEDSIFT_USERNS=host instead."
            )
        else:
            remedy = "Unset FEDSIFT_USER, so that the container takes the owner of its files."
        print(f"Error: user {os.getuid()} cannot read {path}. {remedy}", file=sys.stderr)
        sys.exit(BAD_INPUT_STATUS)


if __name__ == "__main__":
    main(sys.argv[1:])
