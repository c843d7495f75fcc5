"""`sayso stdio`: a thin relay between a client that launches a command and the broker's private socket.

A client starts one for every session, so this package imports only a little of the standard library.
"""

import os
import stat
from hashlib import sha256

# The broker's last line when it stops in good order: it has answered every request that it took.
GOODBYE = b'{"sayso":"goodbye"}'
NOTICE = b"sayso: "  # Starts a line that is for the relay's error output.


class RelayError(Exception):
    pass


def socket_path(config: str) -> str:
    """Where the broker for a config listens. Clients pass on little environment, so this depends on none."""
    folder = f"/tmp/sayso-{os.getuid()}"
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        found = os.lstat(folder)
    except OSError as error:
        raise RelayError(f"cannot use {folder}: {error.strerror}") from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise RelayError(f"{folder} must be a folder that is yours alone")
    return f"{folder}/{sha256(os.fsencode(os.path.realpath(config))).hexdigest()[:24]}"
