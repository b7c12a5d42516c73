"""Keep a current copy of one of the machine's files, in a folder that another container mounts.

Most editors save by putting a new file in place of the old one, and a container that mounts a
single file keeps the old one. Mounting the file's folder would show all that lies beside it, such
as other sites' rows or a whole home folder.

So a small container without a network mounts the file alone, and runs this module. It exits once
the file has been replaced. The engine then restarts it, which mounts the new file.
"""

import shutil
import sys
import time
from pathlib import Path

from fedsift.deploy.services.processes import exit_on_signals

_POLL_SECONDS = 0.2


def keep_copy(original: Path, copy: Path) -> None:
    """Copy a mounted file whenever it is written to, and return once it has been replaced.

    A copy that is out of date is removed at once, so a reader finds the current rows or none.
    """
    first_source = _mount_source(original)
    draft = copy.with_name(f".{copy.name}.draft")
    copied_version = None
    try:
        while _mount_source(original) == first_source:
            status = original.stat()
            if status.st_nlink == 0:
                return
            version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if version != copied_version:
                copy.unlink(missing_ok=True)
                shutil.copyfile(original, draft)
                draft.replace(copy)
                copied_version = version
            time.sleep(_POLL_SECONDS)
    finally:
        copy.unlink(missing_ok=True)
        draft.unlink(missing_ok=True)


def _mount_source(mount_point: Path) -> bytes | None:
    """Return the mounted file's present path on the machine, which shows any rename or deletion."""
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        source, target = line.split(b" ")[3:5]
        if target == bytes(mount_point):
            return source
    return None


if __name__ == "__main__":
    exit_on_signals()
    keep_copy(*map(Path, sys.argv[1:]))
